//! Drives `faults/disk.c`, which stands between a server and its disk and clock.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Server;

#[derive(Debug, Clone, Copy)]
pub enum Trouble {
    None,
    Full,
    Failing,
    Slow,
}

pub struct Disk {
    control: File,
    root: PathBuf,
    synced: PathBuf,
}

fn identity(path: &Path) -> String {
    let found = path.metadata().unwrap();
    let born = found
        .created()
        .expect("the file system knows when a file was made")
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap();
    format!("{}-{}-{}", found.ino(), born.as_secs(), born.subsec_nanos())
}

impl Disk {
    /// For a server that has not run yet.
    pub fn under(server: &mut Server) -> Self {
        let [library, control, synced] = ["disk.so", "control", "synced"].map(|name| server.directory().join(name));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/faults/disk.c");
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", "-O1", source, "-ldl", "-o"])
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
        let root = server.data_dir();
        fs::write(&control, [0; 16]).and(fs::create_dir(&synced)).and(fs::create_dir(&root)).unwrap();
        let variables = [
            ("LD_PRELOAD", &library),
            ("FAULTS_CONTROL", &control),
            ("FAULTS_ROOT", &root),
            ("FAULTS_SYNCED", &synced),
        ];
        server.variables.extend(variables.map(|(key, path)| (key, path.display().to_string())));
        Self { control: File::options().write(true).open(control).unwrap(), root, synced }
    }

    pub fn set(&self, trouble: Trouble) {
        self.control.write_all_at(&(trouble as i64).to_ne_bytes(), 0).unwrap();
    }

    pub fn set_clock_ahead(&self, seconds: i64) {
        self.control.write_all_at(&seconds.to_ne_bytes(), 8).unwrap();
    }

    /// Leaves only the names and contents that have been synced. The server must have been killed.
    pub fn lose_power(&self) {
        let (old, root) = (self.synced.with_extension("old"), identity(&self.root));
        fs::rename(&self.synced, &old).and(fs::create_dir(&self.synced)).and(fs::remove_dir_all(&self.root)).unwrap();
        self.restore(&old, &root, &self.root);
        fs::remove_dir_all(old).unwrap();
    }

    /// What it makes counts as synced.
    fn restore(&self, old: &Path, own: &str, directory: &Path) {
        fs::create_dir(directory).unwrap();
        let mut entries = String::new();
        for line in fs::read_to_string(old.join(own)).unwrap_or_default().lines() {
            let [kind, was, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            let path = directory.join(name);
            if kind == "d" {
                self.restore(old, was, &path);
            } else {
                let mut bytes = fs::read(old.join(was)).unwrap_or_default();
                let length = bytes.len() as u64;
                bytes.truncate(
                    bytes.chunks(4096).rposition(|page| page != [0; 4096]).map_or(0, |page| (page + 1) * 4096),
                );
                let copy = |to: &Path| {
                    fs::write(to, &bytes)
                        .and(File::options().write(true).open(to))
                        .and_then(|it| it.set_len(length))
                        .unwrap();
                };
                copy(&path);
                copy(&self.synced.join(identity(&path)));
            }
            entries += &format!("{kind} {} {name}\n", identity(&path));
        }
        fs::write(self.synced.join(identity(directory)), entries).unwrap();
    }
}
