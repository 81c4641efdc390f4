//! Counts the devices that a group of agents should have, for an autoscaler.

use std::str::FromStr;

use coord_job::settings::{self, Workers};
use coord_proto::v1::{Agent, Vendor};

/// Agents of one vendor that are started and stopped together, such as a Kubernetes Deployment's pods.
#[derive(Clone, Debug)]
pub struct Pool {
    /// Its agents are named like this, a hyphen and more.
    pub name: String,
    vendor: settings::Vendor,
}

impl FromStr for Pool {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (vendor, name) = text.split_once('=').filter(|(_, name)| !name.is_empty()).unwrap_or_default();
        let vendor = match Vendor::named(vendor) {
            Some(Vendor::Nvidia) => settings::Vendor::Nvidia,
            Some(Vendor::Amd) => settings::Vendor::Amd,
            Some(Vendor::Cpu) => settings::Vendor::Cpu,
            _ => return Err("write it as nvidia=NAME, amd=NAME or cpu=NAME"),
        };
        Ok(Self { name: name.into(), vendor })
    }
}

impl Pool {
    /// Its busy devices, and the workers that jobs lack and could take from it. `requests` has each job's settings with the
    /// number of devices that it has.
    pub(crate) fn wanted_devices(&self, agents: &[Agent], requests: &[(&settings::Cluster, usize)]) -> usize {
        let own = agents
            .iter()
            .filter(|agent| agent.name.strip_prefix(&self.name).is_some_and(|rest| rest.starts_with('-')));
        let busy = own.flat_map(|agent| &agent.devices).filter(|device| !device.job.is_empty()).count();
        // A job that names its agents cannot name one that does not exist yet.
        let could_use = |job: &settings::Cluster| {
            job.agents.is_empty() && (job.vendors.is_empty() || job.vendors.contains(&self.vendor))
        };
        let lacking = |&(job, has): &(&settings::Cluster, usize)| match job.workers {
            Workers::Auto => usize::from(has == 0),
            Workers::Exactly(count) => (count.get() as usize).saturating_sub(has),
        };
        busy + requests.iter().filter(|(job, _)| could_use(job)).map(lacking).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use coord_proto::v1::Device;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_wants_its_busy_devices_and_what_jobs_lack_of_its_vendor() {
        let agent = |(name, job): (&str, &str)| Agent {
            name: name.into(),
            devices: vec![Device { job: job.into(), ..Default::default() }],
            ..Default::default()
        };
        let agents = [("gpu-1", "a"), ("gpu-2", ""), ("gpus-at-home", "b")].map(agent);
        let wanted = |job, has| {
            let job = serde_json::from_value(job).unwrap();
            "nvidia=gpu".parse::<Pool>().unwrap().wanted_devices(&agents, &[(&job, has)])
        };
        assert_eq!([wanted(json!({}), 0), wanted(json!({}), 1)], [2, 1]);
        assert_eq!([wanted(json!({"workers": 4}), 0), wanted(json!({"workers": 4}), 3)], [5, 2]);
        assert_eq!([wanted(json!({"vendors": ["amd"]}), 0), wanted(json!({"agents": ["home"]}), 0)], [1, 1]);
    }
}
