//! Files that are opened when they are used, so that no number of shards exhausts the descriptors.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many files a thread keeps open.
const OPEN_FILES: usize = 6;

thread_local! {
    /// The files by the `id` of their handles. The one that was used last comes last.
    static OPEN: RefCell<Vec<(u64, File)>> = const { RefCell::new(Vec::new()) };
}

pub struct Handle {
    pub path: PathBuf,
    id: u64,
    /// For a file that is only read: its size and time, which must not change.
    stamp: Option<(u64, i64)>,
}

impl Handle {
    /// A way back to `file`, which is at `path`.
    pub fn new(path: PathBuf, file: &File, writable: bool) -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let stamp = if writable { None } else { Some(stamp(file)?) };
        Ok(Self { path, id: NEXT.fetch_add(1, Ordering::Relaxed), stamp })
    }

    pub fn with<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        OPEN.with_borrow_mut(|open| {
            let file = match open.iter().position(|&(id, _)| id == self.id) {
                Some(index) => open.remove(index).1,
                None => self.open()?,
            };
            let result = work(&file);
            if open.len() == OPEN_FILES {
                open.remove(0);
            }
            open.push((self.id, file));
            result
        })
    }

    fn open(&self) -> io::Result<File> {
        let file = File::options().read(true).write(self.stamp.is_none()).open(&self.path)?;
        match self.stamp.is_none() || self.stamp == Some(stamp(&file)?) {
            true => Ok(file),
            false => Err(io::Error::other("it was changed while in use")),
        }
    }
}

fn stamp(file: &File) -> io::Result<(u64, i64)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.mtime()))
}

impl Drop for Handle {
    /// Closes this thread's copy. The workers' copies were closed when the workers ended.
    fn drop(&mut self) {
        OPEN.with_borrow_mut(|open| open.retain(|&(id, _)| id != self.id));
    }
}
