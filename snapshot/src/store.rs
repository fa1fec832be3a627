//! All that knows of sled: checksummed blobs of any size. Every call blocks.
//!
//! After a crash, sled holds the operations up to some point and none after it. A blob that was cut short fails
//! its checksum, and so reads as missing.

use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bincode::{Decode, Encode};
use bytes::Bytes;
use parking_lot::Mutex;
use rowbus_model::{Fault, Result, codec};

/// The version of all that the folder holds. It leads each saved state.
const FORMAT: u8 = 1;

/// sled's memory grows with the number of values and with the size of a node, which holds up to 16 of them.
/// It also never syncs a node that is over 128 KiB.
const PIECE_BYTES: usize = 2 << 10;
const CACHE_BYTES: u64 = 16 << 20;

/// The first byte of a key.
#[derive(Debug, Clone, Copy)]
pub enum Space {
    Identity = 1,
    Manifest = 2,
    LogExtent = 3,
    LogHeader = 4,
    LogFrames = 5,
    Run = 6,
}

pub const EVERY_ID: RangeInclusive<u64> = 0..=u64::MAX;

pub struct Store {
    db: sled::Db,
    /// sled's own flush does not reach the disk.
    file: File,
    folder: PathBuf,
    discarded: Mutex<Vec<(Space, u64)>>,
}

const BLOB_KEY: usize = 13;

fn key(space: Space, id: u64, index: u32, piece: u32) -> [u8; BLOB_KEY + 4] {
    let mut key = [space as u8; BLOB_KEY + 4];
    key[1..9].copy_from_slice(&id.to_be_bytes());
    key[9..BLOB_KEY].copy_from_slice(&index.to_be_bytes());
    key[BLOB_KEY..].copy_from_slice(&piece.to_be_bytes());
    key
}

/// Covers the key too, so that a blob cannot pass for another.
fn checksum(space: Space, id: u64, index: u32, bytes: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&key(space, id, index, 0));
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Fault::halt(format!(
                "cannot open the Snapshot's folder {}: {cause}. Check that `dir` can be written and that no other \
                 Snapshot uses it; if it is damaged, remove it, and everything is copied again",
                folder.display()
            ))
        };
        let db = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).open().map_err(|error| refuse(&error))?;
        let file = File::open(folder.join("db")).map_err(|error| refuse(&error))?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(|error| refuse(&error))?;
        Ok(Self { db, file, folder: folder.to_owned(), discarded: Mutex::default() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// sled refuses every write after one has failed, so only a restart helps.
    fn fault(&self, error: impl std::fmt::Display) -> Fault {
        Fault::halt(format!(
            "the store in {} failed: {error}. Free some space or mend the disk, then restart the Snapshot",
            self.folder.display()
        ))
    }

    /// Greater than every id that it gave before, also before a restart.
    pub fn new_id(&self) -> Result<u64> {
        self.db.generate_id().map_err(|error| self.fault(error))
    }

    /// The place must be empty.
    pub fn put(&self, space: Space, id: u64, index: u32, bytes: &[u8]) -> Result<()> {
        let (whole, rest) = bytes.split_at(bytes.len() / PIECE_BYTES * PIECE_BYTES);
        let last = [rest, &checksum(space, id, index, bytes)].concat();
        let pieces = || (0..).zip(whole.chunks(PIECE_BYTES).chain([&last[..]]));
        let insert = |piece, value: &[u8]| {
            self.db.insert(key(space, id, index, piece), value).map(drop).map_err(|error| self.fault(error))
        };
        // sled writes a node again when it splits. Splitting while the values are empty writes each of them once.
        if !whole.is_empty() {
            pieces().try_for_each(|(piece, _)| insert(piece, &[]))?;
        }
        pieces().try_for_each(|(piece, value)| insert(piece, value))
    }

    /// None if it is missing or damaged.
    pub fn get(&self, space: Space, id: u64, index: u32) -> Result<Option<Bytes>> {
        let mut bytes = Vec::new();
        for piece in 0.. {
            let value = match self.db.get(key(space, id, index, piece)) {
                Ok(Some(value)) => value,
                Ok(None) => break,
                Err(sled::Error::Corruption { .. }) => return Ok(None),
                Err(error) => return Err(self.fault(error)),
            };
            bytes.extend_from_slice(&value);
        }
        let sound = bytes.split_last_chunk().filter(|(body, sum)| **sum == checksum(space, id, index, body));
        Ok(sound.map(|(body, _)| body.len()).map(|length| Bytes::from(bytes).slice(..length)))
    }

    /// In order.
    pub fn ids(&self, space: Space) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        let end = key(space, u64::MAX, 0, 0);
        loop {
            let start = key(space, ids.last().map_or(0, |id| id + 1), 0, 0);
            let found = self.db.range(start..end).keys().next().transpose().map_err(|error| self.fault(error))?;
            match found.as_ref().and_then(|key| key.get(1..)?.first_chunk()) {
                Some(id) => ids.push(u64::from_be_bytes(*id)),
                None => return Ok(ids),
            }
        }
    }

    pub fn remove(&self, space: Space, ids: RangeInclusive<u64>) -> Result<()> {
        self.remove_some(space, ids, usize::MAX).map(drop)
    }

    /// Returns how many values it removed.
    fn remove_some(&self, space: Space, ids: RangeInclusive<u64>, most: usize) -> Result<usize> {
        let keys = self.db.range(key(space, *ids.start(), 0, 0)..=key(space, *ids.end(), u32::MAX, u32::MAX)).keys();
        keys.take(most).try_fold(0, |removed, key| {
            key.and_then(|key| self.db.remove(key)).map(|_| removed + 1).map_err(|error| self.fault(error))
        })
    }

    /// Leaves the removal to [`collect`](Self::collect), so it does not block.
    pub fn discard(&self, space: Space, id: u64) {
        self.discarded.lock().push((space, id));
    }

    /// Removes a little of what was discarded. True if more is left.
    pub fn collect(&self) -> Result<bool> {
        const STEP: usize = 4096;
        let Some((space, id)) = self.discarded.lock().pop() else { return Ok(false) };
        if self.remove_some(space, id..=id, STEP)? == STEP {
            self.discard(space, id);
        }
        Ok(!self.discarded.lock().is_empty())
    }

    /// Replaces the one state of a space. A crash leaves the old or the new.
    pub fn save(&self, space: Space, state: &impl Encode) -> Result<()> {
        let id = self.new_id()? + 1;
        self.put(space, id, 0, &[&[FORMAT][..], &codec::pack(&codec::encode(state))].concat())?;
        self.remove(space, 0..=id - 1)
    }

    pub fn load<T: Decode<()>>(&self, space: Space) -> Result<Option<T>> {
        for id in self.ids(space)?.into_iter().rev() {
            let Some(bytes) = self.get(space, id, 0)? else { continue };
            let Some((&FORMAT, packed)) = bytes.split_first() else {
                return Err(Fault::halt(format!(
                    "{} was written by another version of rowbus, and this one reads format {FORMAT}: upgrade \
                     rowbus, or remove the folder to copy everything again",
                    self.folder.display()
                )));
            };
            // An older state must not come back once this one has been acted on.
            self.remove(space, 0..=id.saturating_sub(1))?;
            return codec::decode(&codec::unpack(packed)?).map(Some);
        }
        Ok(None)
    }

    /// All that was written before the call survives a power cut.
    pub fn sync(&self) -> Result<()> {
        self.db.flush().map_err(|error| self.fault(error))?;
        self.file.sync_all().map_err(|error| self.fault(error))
    }
}

#[cfg(test)]
impl Store {
    /// Flips one bit of one value of a space. False if it has none.
    pub fn damage(&self, space: Space, random: &mut fastrand::Rng) -> bool {
        let values: Vec<_> = self.db.scan_prefix([space as u8]).map(|pair| pair.unwrap()).collect();
        let Some((key, value)) = random.choice(&values) else { return false };
        let mut value = value.to_vec();
        let at = random.usize(..value.len());
        value[at] ^= 1 << random.u8(..8);
        self.db.insert(key, value).unwrap();
        true
    }
}
