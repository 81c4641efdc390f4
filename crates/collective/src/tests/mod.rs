mod streams;
#[allow(unsafe_code)]
mod vendor;

use crate::RankInfo;

fn rank<'a>(host: &'a str, site: &'a str, library: Option<(&'a str, u32)>, megabits: f64) -> RankInfo<'a> {
    RankInfo { host, site, library, bytes_per_second: megabits * 125e3, round_trip_seconds: 0.0 }
}
