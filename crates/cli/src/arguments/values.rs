//! Parsers for the values of flags.

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use coord_job::Override;
use coord_job::settings::parse_strength;
use coord_proto::v1::JobState;
use coord_rent::Provider;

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

pub(super) fn max_cost(text: &str) -> Result<Override, String> {
    format!("cluster.max_cost={:?}", price(text)?).parse::<Override>().map_err(|error| error.to_string())
}

pub(super) fn positive_time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("give a number above zero with a unit, such as 90m, 2h or 1h30m")
}

pub(super) fn megabits(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| (0.1..1e6).contains(rate))
        .ok_or("give a plain number of Mbit/s, such as 40")
}

pub(super) fn image_name(text: &str) -> Result<String, &'static str> {
    let is_valid =
        !text.is_empty() && !text.contains("://") && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid.then(|| text.to_owned()).ok_or("write it as REGISTRY/NAME:TAG, without https://")
}

pub(super) fn provider(text: &str) -> Result<Provider, &'static str> {
    Provider::ALL.into_iter().find(|provider| provider.name() == text).ok_or("a provider is vast or runpod")
}
