#![no_main]

hotloop_fuzz::fuzz!(SHARDS);
