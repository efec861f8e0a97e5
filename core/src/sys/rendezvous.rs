//! Handing a value to another context of this process. Only a random token that names it crosses the socket.

use std::collections::BTreeMap;

use super::sync::Mutex;
use crate::Result;
use crate::proto::wire::Token;

/// The values that are on offer, by their tokens.
pub(crate) struct Rendezvous<T>(Mutex<BTreeMap<[u8; Token::LEN], T>>);

impl<T> Rendezvous<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn offer(&'static self, value: T) -> Result<OfferGuard<T>> {
        let Token(token) = Token::random()?;
        self.0.lock().insert(token, value);
        Ok(OfferGuard { token, table: self })
    }

    /// Gives `visit` the value that is on offer under this token, if there is one.
    pub fn visit<U>(&self, token: &[u8], visit: impl FnOnce(&mut T) -> U) -> Option<U> {
        self.0.lock().get_mut(token).map(visit)
    }

    /// Takes the value that is on offer under this token, if there is one.
    pub fn take(&self, token: &[u8]) -> Option<T> {
        self.0.lock().remove(token)
    }
}

/// Keeps a value on offer until it is dropped.
pub(crate) struct OfferGuard<T: 'static> {
    pub token: [u8; Token::LEN],
    table: &'static Rendezvous<T>,
}

impl<T> OfferGuard<T> {
    /// Takes the value back, unless a peer has taken it.
    pub fn withdraw(&self) -> Option<T> {
        self.table.take(&self.token)
    }
}

impl<T> Drop for OfferGuard<T> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
