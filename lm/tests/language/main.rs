//! The tests of `hotloop-lm`. `../reference.py` makes the fixtures, and the results that the ignored tests compare with.

mod chats;
mod data;
mod endurance;
mod hub;
mod models;
mod refusals;
mod sampling;
mod sharding;
mod smollm;
mod support;
