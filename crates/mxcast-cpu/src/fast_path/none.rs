//! Processors other than x86-64 have no fast paths.

#![allow(clippy::extra_unused_type_parameters, reason = "the signatures are those of x86-64")]

use mxcast_core::job::{Decode, Pass};

use crate::region::Region;

pub(crate) unsafe fn pass<R>(pass: &Pass, task: Region, general: &dyn Fn(&Pass, Region)) {
    general(pass, task);
}

pub(crate) unsafe fn decode<R>(_: &Decode, task: Region, general: &dyn Fn(Region)) {
    general(task);
}
