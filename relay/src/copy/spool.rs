//! Blocks in a temporary file, which has no name and goes with its last handle.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rowbus_model::{Block, Definition, Fault, Result};
use rowbus_mysql::Conn;

use super::rows::{self, Client, Sink};

/// Where one block is.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    offset: u64,
    length: usize,
}

#[derive(Default)]
pub struct Spool {
    /// Made for the first block.
    file: Option<Arc<File>>,
    length: u64,
}

impl Spool {
    /// Adds all the rows of a table.
    pub async fn fill(&mut self, conn: &mut Conn, table: &Definition) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        rows::read(conn, table, Sink::Spool(self, &mut extents)).await?;
        Ok(extents)
    }

    pub async fn append(&mut self, block: Block) -> Result<Extent> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => self.file.insert(Arc::new(on_disk(tempfile::tempfile).await?)).clone(),
        };
        let extent = Extent { offset: self.length, length: block.0.len() };
        on_disk(move || file.write_all_at(&block.0, extent.offset)).await?;
        self.length += extent.length as u64;
        Ok(extent)
    }

    /// Stops early if the client leaves.
    pub async fn send(&self, extents: &[Extent], client: &Client) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        for &Extent { offset, length } in extents {
            let (file, mut bytes) = (file.clone(), vec![0; length]);
            let bytes = on_disk(move || file.read_exact_at(&mut bytes, offset).map(|()| bytes)).await?;
            if client.send(Block(bytes.into())).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await.map_err(io::Error::other).flatten();
    outcome.map_err(|error| Fault::from(error).during("keeping a copied table in the temporary folder"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn blocks_come_back_in_any_order_and_again() {
        let mut spool = Spool::default();
        let first = spool.append(Block("first".into())).await.unwrap();
        let second = spool.append(Block("the second".into())).await.unwrap();
        let (client, mut blocks) = tokio::sync::mpsc::channel(3);
        spool.send(&[second, first, second], &client).await.unwrap();
        for expected in ["the second", "first", "the second"] {
            assert_eq!(blocks.recv().await.unwrap().0, expected);
        }
    }
}
