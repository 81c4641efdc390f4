//! Prometheus metrics. Gauges are computed from the cluster's state at each scrape.

use coord_proto::v1::{self, JobState};
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

pub struct Metrics {
    calls: IntCounterVec,
    events: IntCounterVec,
}

const STATES: [JobState; 7] = [
    JobState::Queued,
    JobState::Preparing,
    JobState::Running,
    JobState::Paused,
    JobState::Succeeded,
    JobState::Failed,
    JobState::Cancelled,
];

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        Ok(Self {
            calls: IntCounterVec::new(
                Opts::new("coord_calls_total", "gRPC calls, by whether their token let them in."),
                &["outcome"],
            )?,
            events: IntCounterVec::new(
                Opts::new("coord_events_total", "Steps that were committed, and workers that were lost."),
                &["event"],
            )?,
        })
    }

    pub fn count_call(&self, outcome: tonic::Code) {
        self.calls.with_label_values(&[format!("{outcome:?}")]).inc();
    }

    pub fn count(&self, event: &str, times: usize) {
        self.events.with_label_values(&[event]).inc_by(times as u64);
    }

    /// `pools` has each pool's name with the devices that it should have.
    pub fn render(
        &self,
        jobs: &[v1::Job],
        agents: &[v1::Agent],
        rentals: &v1::ListRentalsResponse,
        pools: &[(&str, usize)],
    ) -> prometheus::Result<String> {
        let registry = Registry::new();
        [&self.calls, &self.events]
            .into_iter()
            .try_for_each(|counter| registry.register(Box::new(counter.clone())))?;
        let gauge = |name: &str, help: &str, labels: &[&str]| {
            let gauge = GaugeVec::new(Opts::new(format!("coord_{name}"), help), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let by_state = gauge("jobs", "Jobs in each state.", &["state"])?;
        for state in STATES {
            by_state
                .with_label_values(&[state.name()])
                .set(jobs.iter().filter(|job| job.state() == state).count() as f64);
        }
        for (name, help, value) in [
            ("agents", "Agents that are connected.", agents.len() as f64),
            ("rentals", "Rented machines that have not been deleted.", rentals.rentals.len() as f64),
            ("rent_per_hour", "What those machines cost together.", rentals.price_per_hour),
        ] {
            gauge(name, help, &[])?.with_label_values::<&str>(&[]).set(value);
        }
        let wanted =
            gauge("devices_wanted", "A pool's busy devices, and those that jobs wait for.", &["pool"])?;
        pools.iter().for_each(|&(pool, devices)| wanted.with_label_values(&[pool]).set(devices as f64));

        type Reading<T> = (&'static str, &'static str, fn(&T) -> f64);
        let of_jobs: [Reading<v1::Job>; 5] = [
            ("job_step", "A running job's last committed step.", |job| job.step.into()),
            ("job_planned_steps", "A running job's total steps.", |job| job.steps.into()),
            ("job_loss", "The running mean of a job's loss.", |job| job.loss.unwrap_or(f64::NAN)),
            ("job_step_seconds", "The running mean of a step's time.", |job| job.seconds_per_step),
            ("job_cost", "What a job's devices have cost so far.", |job| job.cost),
        ];
        for (name, help, read) in of_jobs {
            // Prometheus reserves the label `job`.
            let gauge = gauge(name, help, &["id", "name", "owner"])?;
            let running = jobs.iter().filter(|job| job.state() == JobState::Running);
            running.for_each(|job| gauge.with_label_values(&[&job.id, &job.name, &job.owner]).set(read(job)));
        }
        let of_devices: [Reading<v1::Device>; 3] = [
            ("device_usable_bytes", "The memory that a job may use.", |device| device.usable_bytes as f64),
            ("device_busy", "Whether a device has a job.", |device| f64::from(!device.job.is_empty())),
            ("device_set_aside", "Whether a device is quarantined.", |device| {
                f64::from(!device.set_aside.is_empty())
            }),
        ];
        for (name, help, read) in of_devices {
            let gauge = gauge(name, help, &["agent", "index", "device", "model"])?;
            for (agent, (index, device)) in agents
                .iter()
                .flat_map(|agent| agent.devices.iter().enumerate().map(move |device| (agent, device)))
            {
                gauge
                    .with_label_values(&[&agent.name, &index.to_string(), &device.id, &device.model])
                    .set(read(device));
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
