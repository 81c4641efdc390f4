mod streams;
#[allow(unsafe_code)]
mod vendor;

use crate::Station;

fn station<'a>(host: &'a str, site: &'a str, library: Option<(&'a str, u32)>, megabits: f64) -> Station<'a> {
    Station { host, site, library, bytes_per_second: megabits * 125e3, round_trip_seconds: 0.0 }
}
