//! Parsers for the values of flags.

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use coord_job::settings::parse_strength;
use coord_proto::v1::JobState;

const ADDRESS_FORM: &str = "write it as HOST:PORT, such as 192.168.1.20:7460";

pub(super) fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|mut found| found.next()).ok_or(ADDRESS_FORM)
}

pub(super) fn host_and_port(text: &str) -> Result<String, &'static str> {
    let address = text.trim_start_matches("https://").trim_end_matches('/');
    let (host, port) = address.rsplit_once(':').ok_or(ADDRESS_FORM)?;
    let is_valid = !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok();
    is_valid.then(|| address.to_owned()).ok_or(ADDRESS_FORM)
}

pub(super) fn etcd_url(text: &str) -> Result<String, &'static str> {
    let is_valid = host_and_port(text.trim_start_matches("http://")).is_ok();
    is_valid.then(|| text.to_owned()).ok_or("write it as https://HOST:PORT or http://HOST:PORT")
}

pub(super) fn price(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|price| (0.0..1e9).contains(price)).ok_or("give a plain number, such as 0.35")
}

pub(super) fn strength(text: &str) -> Result<f64, &'static str> {
    parse_strength(text).ok_or("give numbers from -10 to 10, such as 0.6,0.8,1")
}

pub(super) fn age(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).map_err(|_| "give a number with a unit, such as 12h, 30d or 2months")
}

pub(super) fn job_state() -> impl TypedValueParser<Value = JobState> {
    let named =
        |name: String| JobState::ALL.into_iter().find(|state| state.name() == name).unwrap_or_default();
    PossibleValuesParser::new(JobState::ALL.map(JobState::name)).map(named)
}
