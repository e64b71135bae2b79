//! Compiles the protobuf files with `protoc`, which etcd's client needs as well.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=hearth");
    let mut files = fs::read_dir("hearth/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    tonic_prost_build::configure()
        .file_descriptor_set_path(out_dir.join("descriptors.bin"))
        // Before version 3.15, as on Ubuntu 22.04, `optional` needs this flag.
        .protoc_arg("--experimental_allow_proto3_optional")
        .compile_protos(&files, &[PathBuf::from(".")])?;
    Ok(())
}
