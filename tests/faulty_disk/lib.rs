//! For `LD_PRELOAD`: makes the folder `FAULTY_DISK` a disk that can be full, failing or slow, and notes what is synced.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code, clippy::unwrap_used)]

mod platter;

use std::{
    cell::Cell,
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    fs::{self, File},
    io::Write,
    mem::ManuallyDrop,
    os::{
        fd::FromRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use self::platter::Platter;

const EIO: c_int = 5;
const ENOSPC: c_int = 28;
const O_CREAT: c_int = 0o100;
const RTLD_NEXT: *mut c_void = -1isize as _;
/// Of this many calls, a failing disk fails one, and a slow disk holds one up.
const ODDS: u64 = 25;

static PLATTER: LazyLock<Platter> = LazyLock::new(|| Platter::of(std::env::var_os("FAULTY_DISK").unwrap().into()));
static DICE: LazyLock<AtomicU64> =
    LazyLock::new(|| std::env::var("FAULTY_DISK_SEED").unwrap().parse::<u64>().unwrap().into());

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn __errno_location() -> *mut c_int;
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Plain,
    TakesSpace,
    Syncs(c_int),
}

fn roll(bound: u64) -> u64 {
    let mixed = DICE.fetch_add(0x9e37_79b9_7f4a_7c15, Ordering::Relaxed);
    ((mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) % bound
}

fn opened(descriptor: c_int) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()
}

fn named(path: *const c_char) -> Option<PathBuf> {
    std::path::absolute(OsStr::from_bytes(unsafe { CStr::from_ptr(path.as_ref()?) }.to_bytes())).ok()
}

fn note_sync(descriptor: c_int, path: &Path) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, file) = (ONE_AT_A_TIME.lock(), ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) }));
    let about = file.metadata().unwrap();
    if about.is_dir() {
        return PLATTER.keep_folder(path).unwrap();
    }
    // Closing a second descriptor would drop SQLite's locks, so one is opened only where this one cannot read.
    let mut bytes = vec![0; about.len() as usize];
    if file.read_exact_at(&mut bytes, 0).is_err() {
        bytes = fs::read(format!("/proc/self/fd/{descriptor}")).unwrap();
    }
    PLATTER.keep_file(path, about.ino(), &bytes).unwrap();
}

/// The error that a call on the disk ends with, if any.
fn fate(call: Call, path: &Path) -> Option<c_int> {
    let condition = fs::read(PLATTER.condition()).unwrap_or_default();
    let count = || File::options().append(true).create(true).open(PLATTER.tally()).unwrap().write_all(b".").unwrap();
    let error = match &condition[..] {
        b"full" if call == Call::TakesSpace => Some(ENOSPC),
        b"failing" if roll(ODDS) == 0 => Some(EIO),
        b"slow" if matches!(call, Call::Syncs(_)) || roll(ODDS) == 0 => {
            count();
            std::thread::sleep(Duration::from_millis(roll(20).pow(2)));
            None
        }
        _ => None,
    };
    match (error, call) {
        (Some(_), _) => count(),
        (None, Call::Syncs(descriptor)) => note_sync(descriptor, path),
        _ => {}
    }
    error
}

fn fails(call: Call, path: impl FnOnce() -> Option<PathBuf>) -> bool {
    // The calls that this library makes come here too.
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    if IS_INSIDE.replace(true) {
        return false;
    }
    let (errno, path) = (unsafe { *__errno_location() }, path().filter(|path| path.starts_with(&PLATTER.disk)));
    let error = path.and_then(|path| fate(call, &path));
    unsafe { *__errno_location() = error.unwrap_or(errno) };
    IS_INSIDE.set(false);
    error.is_some()
}

/// Each line is a function of the C library, what it returns on failure, its kind, and its file.
macro_rules! stand_in_for {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty, $failure:expr, $call:expr, $path:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Real = unsafe extern "C" fn($($type),*) -> $result;
            static REAL: LazyLock<Real> = LazyLock::new(|| unsafe {
                std::mem::transmute::<*mut c_void, Real>(dlsym(RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()))
            });
            if fails($call, || $path) { $failure } else { unsafe { REAL($($argument),*) } }
        }
    )*};
}

fn opening(flags: c_int) -> Call {
    if flags & O_CREAT == 0 { Call::Plain } else { Call::TakesSpace }
}

type Name = *const c_char;
type Buffer = *mut c_void;

stand_in_for! {
    open(path: Name, flags: c_int, mode: c_uint) -> c_int, -1, opening(flags), named(path);
    open64(path: Name, flags: c_int, mode: c_uint) -> c_int, -1, opening(flags), named(path);
    opendir(path: Name) -> Buffer, std::ptr::null_mut(), Call::Plain, named(path);
    statx(at: c_int, path: Name, flags: c_int, mask: c_uint, out: Buffer) -> c_int, -1, Call::Plain, named(path);
    mkdir(path: Name, mode: c_uint) -> c_int, -1, Call::TakesSpace, named(path);
    linkat(from_at: c_int, from: Name, at: c_int, to: Name, flags: c_int) -> c_int, -1, Call::TakesSpace, named(to);
    rename(from: Name, to: Name) -> c_int, -1, Call::Plain, named(to);
    unlink(path: Name) -> c_int, -1, Call::Plain, named(path);
    read(file: c_int, out: Buffer, size: usize) -> isize, -1, Call::Plain, opened(file);
    pread64(file: c_int, out: Buffer, size: usize, at: i64) -> isize, -1, Call::Plain, opened(file);
    write(file: c_int, bytes: Buffer, size: usize) -> isize, -1, Call::TakesSpace, opened(file);
    pwrite64(file: c_int, bytes: Buffer, size: usize, at: i64) -> isize, -1, Call::TakesSpace, opened(file);
    fsync(file: c_int) -> c_int, -1, Call::Syncs(file), opened(file);
    fdatasync(file: c_int) -> c_int, -1, Call::Syncs(file), opened(file);
}
