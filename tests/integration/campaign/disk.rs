//! The disk that `tests/faulty_disk` puts under a process, and what a loss of power does to it.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::platter::{Listing, Platter};
use crate::support::Dice;

pub struct Disk(Platter);

impl Disk {
    pub fn new(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        let platter = Platter::of(folder.canonicalize().unwrap());
        fs::create_dir(&platter.records).unwrap();
        Self(platter)
    }

    pub fn put_under(&self, command: &mut Command, seed: u64) {
        let library = Path::new(env!("CARGO_BIN_EXE_freshet")).with_file_name("examples/libfaulty_disk.so");
        assert!(library.exists(), "run this through scripts/test");
        command.env("LD_PRELOAD", library).env("FAULTY_DISK", &self.0.disk).env("FAULTY_DISK_SEED", seed.to_string());
    }

    pub fn set_condition(&self, condition: &str) {
        fs::write(self.0.condition(), condition).unwrap();
    }

    /// How many calls have been failed or delayed.
    pub fn harmed_calls(&self) -> u64 {
        fs::metadata(self.0.tally()).map_or(0, |tally| tally.len())
    }

    /// Undoes what was not synced: all of it, or each name and content by chance. Returns how many it undid.
    pub fn lose_power(&self, dice: &mut Dice) -> u64 {
        let mut loss = Loss { platter: &self.0, is_total: dice.below(2) == 0, dice, undone: 0, used: HashSet::new() };
        loss.strike(&self.0.disk);
        loss.used.insert(self.0.tally());
        let records = fs::read_dir(&self.0.records).unwrap().map(|record| record.unwrap().path());
        records.filter(|record| !loss.used.contains(record)).for_each(|record| fs::remove_file(record).unwrap());
        loss.undone
    }
}

struct Loss<'a> {
    platter: &'a Platter,
    is_total: bool,
    dice: &'a mut Dice,
    undone: u64,
    /// The records of what is left.
    used: HashSet<PathBuf>,
}

impl Loss<'_> {
    fn takes(&mut self) -> bool {
        let takes = self.is_total || self.dice.below(2) == 0;
        self.undone += u64::from(takes);
        takes
    }

    fn synced_names(&self, folder: &Path) -> Listing {
        let lines = fs::read_to_string(self.platter.listing(folder)).unwrap_or_default();
        lines
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(inode, name)| (name.into(), inode.parse().ok()))
            .collect()
    }

    /// What it leaves is synced from then on.
    fn strike(&mut self, folder: &Path) {
        let (synced, now) = (self.synced_names(folder), self.platter.list(folder).unwrap());
        for name in synced.keys().chain(now.keys()).collect::<BTreeSet<_>>() {
            if synced.get(name) != now.get(name) && self.takes() {
                let path = folder.join(name);
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
                if let Some(Some(inode)) = synced.get(name) {
                    fs::hard_link(self.platter.link(*inode), path).unwrap();
                }
            }
        }
        for (name, inode) in self.platter.list(folder).unwrap() {
            match inode {
                Some(inode) => self.strike_file(&folder.join(name), inode),
                None => self.strike(&folder.join(name)),
            }
        }
        self.platter.keep_folder(folder).unwrap();
        self.used.insert(self.platter.listing(folder));
    }

    fn strike_file(&mut self, path: &Path, inode: u64) {
        let (mut bytes, synced) = (fs::read(path).unwrap(), fs::read(self.platter.content(inode)).ok());
        if synced.as_ref() != Some(&bytes) {
            if !(bytes.is_empty() && synced.is_none()) && self.takes() {
                bytes = synced.unwrap_or_else(|| bytes[..self.dice.below(bytes.len() as u64) as usize].into());
                fs::write(path, &bytes).unwrap();
            }
            self.platter.keep_file(path, inode, &bytes).unwrap();
        }
        self.used.extend([self.platter.link(inode), self.platter.content(inode)]);
    }
}

#[test]
#[ignore = "needs the faulty disk; run scripts/test"]
fn a_loss_of_power_keeps_only_what_was_synced() {
    let folder = tempfile::tempdir().unwrap();
    let disk = Disk::new(folder.path().join("disk"));
    let mut writer = Command::new(std::env::var("FRESHET_TEST_PYTHON").expect("run this through scripts/test"));
    let script = "
import os
def write(name, syncs):
    with open(name, 'a') as file:
        file.write('text'); file.flush()
        if syncs: os.fsync(file)
write('whole', True); write('grown', True); write('removed', True); write('torn', False)
os.fsync(os.open('.', os.O_RDONLY))
write('grown', False); write('nameless', True); os.remove('removed')";
    disk.put_under(writer.args(["-c", script]).current_dir(&disk.0.disk), 1);
    assert!(writer.status().unwrap().success());
    assert_eq!(disk.lose_power(&mut Dice(1)), 4);
    let read = |name| fs::read_to_string(disk.0.disk.join(name)).ok();
    assert_eq!(["whole", "grown", "removed"].map(read), [(); 3].map(|()| Some("text".into())));
    assert!(read("nameless").is_none() && read("torn").unwrap().len() < 4);
    assert_eq!(disk.lose_power(&mut Dice(1)), 0);
}
