//! The receiving half of a control socket. It never waits, and never reads past the message that it is on.

use std::io::IoSliceMut;
use std::mem::{self, MaybeUninit};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::control_socket::{DESCRIPTOR_BATCH, broken};
use super::handler::MAX_DESCRIPTORS;
use crate::proto::wire::control::{HEADER_LEN, MAX_MESSAGE, Message, Preamble};
use crate::{Error, Result, Status};

/// Each read gives `None` until all its bytes have come.
#[derive(Default)]
pub(super) struct Reader {
    buffer: Vec<u8>,
    filled: usize,
    /// Only an initiator takes descriptors. The kernel closes those that are sent to anyone else.
    descriptors: Option<Vec<OwnedFd>>,
}

impl Reader {
    pub fn taking_descriptors() -> Self {
        Self { descriptors: Some(Vec::new()), ..Self::default() }
    }

    /// The descriptors that came since the last call.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        self.descriptors.as_mut().map(mem::take).unwrap_or_default()
    }

    pub fn preamble(&mut self, socket: BorrowedFd<'_>) -> Result<Option<Preamble>> {
        if !self.fill(socket, Preamble::LEN)? {
            return Ok(None);
        }
        self.filled = 0;
        let preamble = Preamble::decode(&self.buffer[..Preamble::LEN]);
        preamble.map(Some).ok_or_else(|| Error::new(Status::BadAddress, "it does not speak peal's protocol"))
    }

    /// Makes room for the longest message, so that no later read allocates.
    pub fn reserve(&mut self) -> Result<()> {
        Ok(self.buffer.try_reserve_exact((HEADER_LEN + MAX_MESSAGE).saturating_sub(self.buffer.len()))?)
    }

    pub fn message(&mut self, socket: BorrowedFd<'_>) -> Result<Option<Message>> {
        self.body(socket)?.map(Message::decode).transpose()
    }

    /// The bytes of a message that follow its length.
    pub fn body(&mut self, socket: BorrowedFd<'_>) -> Result<Option<&[u8]>> {
        if !self.fill(socket, HEADER_LEN)? {
            return Ok(None);
        }
        let end = HEADER_LEN + Message::body_len(std::array::from_fn(|i| self.buffer[i]))?;
        if !self.fill(socket, end)? {
            return Ok(None);
        }
        self.filled = 0;
        Ok(Some(&self.buffer[HEADER_LEN..end]))
    }

    fn fill(&mut self, socket: BorrowedFd<'_>, len: usize) -> Result<bool> {
        self.buffer.resize(len.max(self.buffer.len()), 0);
        while self.filled < len {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTOR_BATCH))];
            let wanted = self.descriptors.as_ref().is_some_and(|held| held.len() < MAX_DESCRIPTORS);
            let mut ancillary = if wanted { RecvAncillaryBuffer::new(&mut space) } else { Default::default() };
            let into = &mut [IoSliceMut::new(&mut self.buffer[self.filled..len])];
            match net::recvmsg(socket, into, &mut ancillary, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC) {
                Ok(received) if received.bytes == 0 => return Err(broken(Errno::PIPE)),
                Ok(received) => self.filled += received.bytes,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(false),
                Err(errno) => return Err(broken(errno)),
            }
            for message in ancillary.drain() {
                if let (RecvAncillaryMessage::ScmRights(batch), Some(held)) = (message, &mut self.descriptors) {
                    held.extend(batch);
                }
            }
        }
        Ok(true)
    }
}
