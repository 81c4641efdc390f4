//! Whether a machine on the internet could reach an address.

use std::net::IpAddr;

use url::{Host, Url};

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            // 100.64.0.0/10 is for carrier-grade NAT (RFC 6598), and Tailscale uses it.
            let is_shared = matches!(address.octets(), [100, 64..=127, ..]);
            is_shared
                || address.is_private()
                || address.is_loopback()
                || address.is_link_local()
                || address.is_unspecified()
        }
        IpAddr::V6(address) => {
            address.is_unique_local()
                || address.is_loopback()
                || address.is_unicast_link_local()
                || address.is_unspecified()
        }
    }
}

pub(crate) fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => is_private(address.into()),
        Some(Host::Ipv6(address)) => is_private(address.into()),
        _ => url.domain() == Some("localhost"),
    }
}

/// Those of a coordinator's `HOST:PORT` addresses that resolve to a public one. If there is none, the error is the remedy.
pub async fn reachable_addresses(advertised: &[String]) -> Result<Vec<String>, String> {
    let mut public = Vec::new();
    for address in advertised {
        let resolved = tokio::net::lookup_host(address).await;
        if resolved.into_iter().flatten().any(|found| !is_private(found.ip())) {
            public.push(address.clone());
        }
    }
    let port = advertised.first().and_then(|address| address.rsplit(':').next()).unwrap_or("7460");
    Some(public).filter(|public| !public.is_empty()).ok_or_else(|| {
        format!(
            "a rented machine could not reach the coordinator, which advertises only private or unknown addresses ({}). \
             Behind a home router, forward TCP port {port} to the coordinator's machine, and restart the coordinator with \
             `--advertise {}PUBLIC_IP:{port}`. If your internet provider gives you no public address, advertise a TCP \
             tunnel's address instead",
            advertised.join(", "),
            advertised.last().map(|own| format!("{own},")).unwrap_or_default(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_public_addresses_are_given_to_a_rented_machine() {
        let private = [
            "localhost",
            "0.0.0.0",
            "10.1.1.1",
            "172.17.0.1",
            "169.254.1.1",
            "100.101.1.2",
            "[fd00::1]",
            "[::ffff:192.168.1.2]",
            "192.168.1.20",
        ];
        let private = Vec::from(private.map(|host| format!("{host}:7000")));
        let refusal = reachable_addresses(&private).await.unwrap_err();
        assert!(
            refusal.contains("forward TCP port 7000") && refusal.contains("192.168.1.20:7000,PUBLIC_IP:7000")
        );

        let public = Vec::from(["203.0.113.7:1", "100.128.0.1:1", "[2001:db8::1]:1"].map(String::from));
        assert_eq!(reachable_addresses(&[private, public.clone()].concat()).await, Ok(public));
    }
}
