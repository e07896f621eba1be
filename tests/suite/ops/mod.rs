//! Each operation against the f64 reference, one family a file, with its edge cases beside it.

mod attention;
mod custom;
mod elementwise;
mod gather;
mod loss;
mod matmul;
mod order;
mod random;
mod reduce;
mod softmax;
mod view;
