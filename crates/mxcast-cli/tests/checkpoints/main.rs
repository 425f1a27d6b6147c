//! `mxcast convert` and `mxcast check`, run as a user runs them, on small generated models.

mod advice;
mod calibration;
mod checking;
mod converting;
mod experts;
mod layers;
mod layouts;
mod model;
mod mutation;
mod refusals;
mod safety;
mod sandbox;
mod size;
mod sources;
mod unsound;
