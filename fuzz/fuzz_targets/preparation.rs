#![no_main]

hotloop_fuzz::fuzz!(PREPARATION);
