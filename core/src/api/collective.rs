//! Steps that all the ranks of a group take together.

use super::{Connection, Import};
use crate::proto::text::Escaped;
use crate::{Error, Result, Status};

/// Longer than any address or key. It keeps a broken all-gather from causing a huge allocation.
const LONGEST_PART: u32 = 16 << 20;

pub type AllGather = Box<dyn FnMut(&[u8], &mut [u8]) -> Result<()> + Send>;

/// The launcher's all-gather, for parts of any length.
pub(super) struct Collective {
    pub size: u32,
    pub all_gather: AllGather,
}

impl Collective {
    pub fn gather_equal(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; mine.len() * self.size as usize];
        (self.all_gather)(mine, &mut all).map_err(|error| error.during("the all-gather"))?;
        Ok(all)
    }

    /// Every rank's part. A rank that failed takes part all the same, so that the others fail too and do not hang.
    pub fn gather(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (status, mut part) = match &mine {
            Ok(part) => (Status::Ok, part.clone()),
            Err(error) => (error.status(), error.to_string().into_bytes()),
        };
        let heads = self.gather_equal([status as u32, part.len() as u32].map(u32::to_le_bytes).as_flattened())?;
        let heads: Vec<u32> = heads.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let heads = heads.as_chunks::<2>().0;
        let longest = heads.iter().map(|&[_, len]| len).max().unwrap_or(0);
        if longest > LONGEST_PART {
            return Err(Error::new(Status::InvalidArgument, "the all-gather returned bytes that no rank sent"));
        }
        part.resize(longest as usize, 0);
        let parts = if longest == 0 { Vec::new() } else { self.gather_equal(&part)? };
        mine?;
        let parts = heads.iter().enumerate().map(|(rank, &[status, len])| {
            let part = &parts[rank * longest as usize..][..len as usize];
            match Status::from_code(status) {
                Status::Ok => Ok(part.to_vec()),
                status => Err(Error::new(status, format_args!("rank {rank} failed: {}", Escaped::new(part)))),
            }
        });
        parts.collect()
    }

    /// Succeeds on every rank, or on none.
    pub fn agree<T>(&mut self, mine: Result<T>) -> Result<T> {
        self.gather(mine.as_ref().map(|_| Vec::new()).map_err(Error::clone))?;
        mine
    }

    pub fn import_all(
        &mut self,
        peers: &[Connection],
        key: Result<Vec<u8>>,
        import: fn(&Connection, &[u8]) -> Result<Import>,
    ) -> Result<Vec<Import>> {
        let keys = self.gather(key)?;
        self.agree(peers.iter().zip(keys).map(|(peer, key)| import(peer, &key)).collect())
    }
}
