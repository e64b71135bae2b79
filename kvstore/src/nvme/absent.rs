//! Stands in for the index in a build without the `nvme` feature, where no drive opens.

use std::{io, path::PathBuf};

use super::{Neighbours, Record, Removal, Summary};
use crate::{BlockKey, OpenError, space::Pages};

pub(super) enum Index {}

impl Index {
    pub fn open(dir: PathBuf) -> Result<Self, OpenError> {
        let source = io::Error::new(io::ErrorKind::Unsupported, "this build has no NVMe tier");
        Err(OpenError::Folder { dir, source })
    }

    pub fn scan(&self, _: impl FnMut(Summary)) -> io::Result<()> {
        match *self {}
    }

    pub fn record(&self, _: Pages) -> Option<Record> {
        match *self {}
    }

    pub fn neighbours(&self, _: &BlockKey, _: impl Fn(&BlockKey) -> bool) -> Neighbours {
        match *self {}
    }

    pub fn compact(&self) {
        match *self {}
    }

    pub fn commit(&self, _: &[Removal], _: &[Record]) -> io::Result<()> {
        match *self {}
    }
}
