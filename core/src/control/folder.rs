//! The folder of `PEAL_SOCKET_DIR`, by which contexts with different network namespaces reach each other's Unix socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::listener::{BACKLOG, is_socket_name};
use super::socket::stream_socket;

/// It is held open, so that its path may be longer than a socket's, or relative to a working directory that changes.
pub(super) struct Folder {
    fd: OwnedFd,
    /// The suffix of this host's socket names. On a shared volume, other hosts' live sockets would look stale here.
    suffix: String,
}

/// A socket's file, which is removed when this is dropped.
pub(super) struct SocketFile {
    folder: Arc<Folder>,
    name: String,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(self.folder.path(&self.name)) {
            log::warn!("removing {} from PEAL_SOCKET_DIR: {error}", self.name);
        }
    }
}

fn path_of(fd: &OwnedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd()).into()
}

fn open_path(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

fn connect(path: &Path) -> Result<OwnedFd, Errno> {
    let socket = stream_socket(AddressFamily::UNIX)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
}

impl Folder {
    pub fn open(path: &str, host: u128) -> io::Result<Self> {
        Ok(Self { fd: open_path(path.as_ref(), OFlags::DIRECTORY)?, suffix: format!(".{host:032x}") })
    }

    fn path(&self, file: &str) -> PathBuf {
        path_of(&self.fd).join(file)
    }

    /// Connects to the socket that an address names. The name is a peer's text, and must not lead out of the folder.
    pub fn connect(&self, name: &[u8]) -> Result<OwnedFd, Errno> {
        let name = str::from_utf8(name).ok().filter(|name| is_socket_name(name)).ok_or(Errno::NOENT)?;
        connect(&self.path(&format!("{name}{}", self.suffix)))
    }

    /// Listens under that name, for every user who may enter the folder: as on any listener, the token admits a peer.
    pub fn listen(self: &Arc<Self>, name: &str) -> io::Result<(OwnedFd, SocketFile)> {
        self.remove_stale_sockets();
        // The socket gets its final name only once it listens, or another context could remove it as stale.
        let (socket, early) = (stream_socket(AddressFamily::UNIX)?, self.path(name));
        net::bind(&socket, &SocketAddrUnix::new(&early)?)?;
        let mut file = SocketFile { folder: self.clone(), name: name.into() };
        net::listen(&socket, BACKLOG)?;
        // Change the mode by descriptor, so as not to follow a symlink that another user has swapped in.
        fs::set_permissions(path_of(&open_path(&early, OFlags::NOFOLLOW)?), Permissions::from_mode(0o666))?;
        let name = format!("{name}{}", self.suffix);
        fs::rename(early, self.path(&name))?;
        file.name = name;
        Ok((socket, file))
    }

    /// Removes the sockets of this host's processes that exited without destroying their contexts, where permitted.
    fn remove_stale_sockets(&self) {
        for entry in fs::read_dir(path_of(&self.fd)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.to_str().and_then(|name| name.strip_suffix(&self.suffix)).is_some_and(is_socket_name)
                && entry.file_type().is_ok_and(|kind| kind.is_socket())
                && connect(&entry.path()).err() == Some(Errno::CONNREFUSED)
            {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
