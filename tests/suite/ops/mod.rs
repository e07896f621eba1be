//! Each operation against the f64 reference, one family a file, with its edge cases beside it.

mod attention;
mod batch_norm;
mod composed;
mod conv;
mod ctc;
mod custom;
mod elementwise;
mod gather;
mod loops;
mod loss;
mod matmul;
mod norm;
mod order;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod softmax;
mod special;
mod view;
