//! Names a model by the bytes of its files, on all cores.

use std::{fs::File, io, num::NonZeroUsize, os::unix::fs::FileExt, path::PathBuf, thread};

use pyo3::prelude::*;

/// The digest is over pieces of this size, so that threads can share the work.
const PIECE_BYTES: u64 = 1 << 20;

/// BLAKE3 over the contents of the files, in order, in hexadecimal.
#[pyfunction]
pub fn digest_files(py: Python<'_>, paths: Vec<PathBuf>) -> io::Result<String> {
    py.detach(|| {
        let mut digest = blake3::Hasher::new();
        for path in &paths {
            let named = |error: io::Error| {
                io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
            };
            digest.update(File::open(path).and_then(digest_file).map_err(named)?.as_bytes());
        }
        Ok(digest.finalize().to_string())
    })
}

fn digest_file(file: File) -> io::Result<blake3::Hash> {
    let length = file.metadata()?.len();
    let mut hashes = vec![[0; 32]; length.div_ceil(PIECE_BYTES) as usize];
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let share = hashes.len().div_ceil(threads).max(1);
    let hash_share = |number: usize, hashes: &mut [[u8; 32]]| {
        let mut buffer = vec![0; PIECE_BYTES as usize];
        for (index, hash) in (number * share..).zip(hashes) {
            let start = index as u64 * PIECE_BYTES;
            let piece = &mut buffer[..PIECE_BYTES.min(length - start) as usize];
            file.read_exact_at(piece, start)?;
            *hash = blake3::hash(piece).into();
        }
        io::Result::Ok(())
    };
    thread::scope(|scope| {
        let shares = hashes.chunks_mut(share).enumerate();
        let running: Vec<_> = shares
            .map(|(number, hashes)| scope.spawn(move || hash_share(number, hashes)))
            .collect();
        running.into_iter().try_for_each(|thread| thread.join().expect("hashing does not panic"))
    })?;
    Ok(blake3::hash(hashes.as_flattened()))
}
