//! The addresses at which one agent can reach another.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

const MAX_OWN_ADDRESSES: usize = 8;

#[derive(Clone, Debug)]
pub struct Endpoints {
    /// The agent's and the coordinator's ends of the control connection.
    pub agent: IpAddr,
    pub coordinator: IpAddr,
    pub host: String,
    pub site: String,
    /// The agent's interface addresses, which behind NAT differ from the one that the coordinator sees.
    pub own: Vec<IpAddr>,
}

impl Endpoints {
    pub fn new([agent, coordinator]: [IpAddr; 2], hello: &coord_proto::worker::Hello) -> Self {
        let own = hello
            .addresses
            .iter()
            .filter_map(|address| address.parse().ok())
            .take(MAX_OWN_ADDRESSES)
            .collect();
        Self { agent, coordinator, host: format!("{} at {agent}", hello.host), site: hello.site.clone(), own }
    }

    pub fn addresses_from(&self, caller: &Self, port: u16) -> Vec<String> {
        let seen = if caller.host == self.host {
            Ipv4Addr::LOCALHOST.into()
        } else if self.agent.is_loopback() {
            // The agent runs on the coordinator's machine, so the caller reaches both at one address.
            caller.coordinator
        } else {
            self.agent
        };
        // On any other network, a private address would belong to an unrelated machine.
        let is_near = caller.host != self.host
            && (caller.agent == self.agent || !self.site.is_empty() && caller.site == self.site);
        let others = self.own.iter().copied().filter(|own| is_near && *own != seen);
        [seen].into_iter().chain(others).map(|ip| SocketAddr::new(ip, port).to_string()).collect()
    }
}

#[cfg(test)]
mod tests {
    use coord_proto::worker::Hello;

    use super::*;

    #[test]
    fn a_private_address_is_given_only_to_those_on_its_network() {
        let at = |host: &str, public: &str, site: &str| {
            let hello = Hello {
                host: host.into(),
                site: site.into(),
                addresses: vec!["192.168.1.5".into()],
                ..Default::default()
            };
            Endpoints::new([public, "192.0.2.1"].map(|address| address.parse().unwrap()), &hello)
        };
        let rig = at("rig", "198.51.100.7", "home");
        let from = |caller| rig.addresses_from(&caller, 9).join(" ");
        assert_eq!(from(at("rig", "198.51.100.7", "home")), "127.0.0.1:9");
        assert_eq!(from(at("laptop", "198.51.100.7", "")), "198.51.100.7:9 192.168.1.5:9");
        assert_eq!(from(at("tunnelled", "203.0.113.2", "home")), "198.51.100.7:9 192.168.1.5:9");
        assert_eq!(from(at("rented", "203.0.113.2", "")), "198.51.100.7:9");
    }
}
