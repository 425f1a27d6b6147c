//! Makes the output appear whole or not at all, and keeps it away from the source.
//!
//! The checkpoint is built in a hidden folder beside its destination, synced, and renamed. That
//! folder is locked while in use; one that a killed run left behind is cleared by the next.

use std::collections::HashSet;
use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::companions::Companions;
use crate::Result;
use crate::error::{Attempt, refuse};
use crate::read::{CONFIG, INDEX, MODELOPT_CONFIG, Model};

pub struct Destination {
    /// Absolute, and free of links.
    path: PathBuf,
    parent: PathBuf,
    workspace: PathBuf,
    force: bool,
    /// The mode of the folder that is replaced.
    mode: Option<u32>,
}

impl Destination {
    /// Checks that writing to `given` can harm nothing that the user wants to keep.
    pub fn new(given: &Path, source: &Model, companions: &Companions, force: bool) -> Result<Self> {
        let (name, path) = (given.display(), resolve(given).or_cannot("write to", given)?);
        let (Some(parent), Some(leaf)) = (path.parent(), path.file_name()) else {
            refuse!("{name} cannot be the destination: name a new folder");
        };
        let hidden = [".".as_ref(), leaf, ".mxcast-partial".as_ref()];
        let (parent, workspace) = (parent.to_owned(), parent.join(OsString::from_iter(hidden)));

        let folder = source.folder.canonicalize().or_cannot("read", &source.folder)?;
        if path.starts_with(&folder) {
            refuse!("{name} is within the source, which is never written: choose another place");
        }
        let inputs = [folder.join(CONFIG), folder.join(INDEX), folder].into_iter();
        let shards = source.shards.iter().map(|shard| shard.path().to_owned());
        let mut inputs = inputs.chain(shards).chain(companions.paths()).flat_map(fs::canonicalize);
        if let Some(input) = inputs.find(|i| i.starts_with(&path) || i.starts_with(&workspace)) {
            let input = input.display();
            refuse!("writing {name} would destroy the source's {input}: choose another place");
        }
        if let Ok(existing) = path.symlink_metadata() {
            if env::current_dir().is_ok_and(|current| current.starts_with(&path)) {
                refuse!("{name} holds the current folder: name a new folder inside it");
            } else if existing.is_dir()
                && parent.metadata().is_ok_and(|p| p.dev() != existing.dev())
            {
                refuse!("{name} is a mount point: name a new folder inside it");
            } else if !existing.is_dir() && !existing.is_file() {
                refuse!("{name} exists and is not a folder: choose another place");
            } else if !force && holds_only_a_checkpoint(&path, companions) {
                refuse!("{name} exists: pass --force to replace it, or choose another name");
            } else if !force && !fs::read_dir(&path).is_ok_and(|mut all| all.next().is_none()) {
                refuse!(
                    "{name} exists, and is not just a checkpoint: name a new or empty folder, \
                     since --force erases everything in it"
                );
            }
        }
        let mode = path.metadata().ok().filter(|old| old.is_dir()).map(|old| old.mode() & 0o7777);
        Ok(Self { path, parent, workspace, force, mode })
    }

    /// Makes an empty folder to build the checkpoint in.
    pub fn stage(&self) -> Result<Staging<'_>> {
        let workspace = &self.workspace;
        if workspace.is_symlink() {
            refuse!("{} is in the way: remove it", workspace.display());
        }
        let lock = fs::create_dir_all(workspace).and_then(|()| File::open(workspace));
        let lock = lock.or_cannot("create", &self.path)?;
        // Some network file systems have no locks; they still get a whole output.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            refuse!("another conversion is writing {}: wait for it", self.path.display());
        }
        let staging = Staging { destination: self, folder: workspace.join("new"), _lock: lock };
        match fs::remove_dir_all(&staging.folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => fs::create_dir(&staging.folder),
        }
        .or_cannot("create", &staging.folder)?;
        // What is meant for a private folder is private from the start.
        self.set_mode(&staging.folder, 0o700);
        Ok(staging)
    }

    /// Gives `folder` the mode of the one that it replaces, and the bits in `extra`.
    fn set_mode(&self, folder: &Path, extra: u32) {
        // A file system without modes refuses this, and has none to lose.
        let _ =
            self.mode.map(|mode| fs::set_permissions(folder, Permissions::from_mode(mode | extra)));
    }
}

/// An unfinished checkpoint. Dropping it removes whatever was not published.
pub struct Staging<'a> {
    destination: &'a Destination,
    folder: PathBuf,
    _lock: File,
}

impl Staging<'_> {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn publish(self) -> Result<()> {
        let Destination { path, parent, force, .. } = self.destination;
        sync(&self.folder).or_cannot("write", path)?;
        if *force && path.exists() { self.replace(path) } else { fs::rename(&self.folder, path) }
            .or_cannot("create", path)?;
        self.destination.set_mode(path, 0);
        // The checkpoint is in place, whether or not its new name can be synced too.
        let _ = File::open(parent).and_then(|parent| parent.sync_all());
        Ok(())
    }

    /// Swaps the new folder with the old, in one step where the file system can.
    fn replace(&self, path: &Path) -> io::Result<()> {
        if renameat_with(CWD, &self.folder, CWD, path, RenameFlags::EXCHANGE).is_ok() {
            return Ok(());
        }
        let old = self.destination.workspace.join("old");
        fs::rename(path, &old)?;
        fs::rename(&self.folder, path).inspect_err(|_| drop(fs::rename(&old, path)))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.destination.workspace);
    }
}

/// Whether a folder has a quantized model, and only such names as a conversion writes. `--force`
/// erases all that is in a folder, so it is not suggested for any other.
fn holds_only_a_checkpoint(folder: &Path, companions: &Companions) -> bool {
    let Ok(model) = Model::open(folder) else { return false };
    let names =
        companions.copied.iter().map(String::as_str).chain([CONFIG, INDEX, MODELOPT_CONFIG]);
    let shards = model.shards.iter().map(|shard| shard.path().to_owned());
    let written = names.map(|name| folder.join(name)).chain(shards).collect();
    model.config.quantization().is_some() && holds_only(folder, &written)
}

/// Whether every file in a folder, however deep or hidden, is one of `files`.
fn holds_only(folder: &Path, files: &HashSet<PathBuf>) -> bool {
    let is_known = |path: PathBuf| {
        files.contains(&path)
            || (files.iter().any(|file| file.starts_with(&path)) && holds_only(&path, files))
    };
    fs::read_dir(folder).is_ok_and(|mut all| all.all(|e| e.is_ok_and(|e| is_known(e.path()))))
}

/// Follows the links in a path whose end need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(error), Some(parent), Some(leaf)) if error.kind() == ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(leaf))
        }
        (resolved, ..) => resolved,
    }
}

/// Waits until a file, or a folder and all in it, is on the disk.
fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync(&entry?.path()))?;
    }
    match File::open(path)?.sync_all() {
        // Not every file system syncs folders.
        Err(_) if path.is_dir() => Ok(()),
        result => result,
    }
}
