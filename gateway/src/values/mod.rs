//! Converts values between Arrow and what clients use: Postgres's text and binary forms, and JSON.

mod decode;
mod encode;
mod json;

use hopgate_types::time::{DAY, Nanos};

pub(crate) use decode::{decode, decode_binary, take_field};
pub(crate) use encode::WireEncoder;

/// Binary dates and timestamps count from 2000.
const DAYS_TO_2000: i32 = 10_957;
const MICROS_TO_2000: i64 = (DAYS_TO_2000 as Nanos * DAY / 1000) as i64;
