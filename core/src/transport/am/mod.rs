//! Active messages: requests travel as frames, and the proxy of the target carries them out.

pub(crate) mod initiator;
pub(crate) mod link;
mod replies;
pub(crate) mod responder;
