//! Each operation against the f64 reference, one family a file, with its edge cases beside it.

mod attention;
mod elementwise;
mod gather;
mod matmul;
mod random;
mod reduce;
mod softmax;
mod view;
