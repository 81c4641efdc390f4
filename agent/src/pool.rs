//! The agent's devices and their trainers, which outlast its connections to the coordinator.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coord_proto::worker::{Command, Empty, Fault, FreeMemory, Quarantine, command, from_agent, report};
use coord_proto::{printable, v1};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use crate::ReadyDevice;
use crate::context::AgentContext;
use crate::discovery::{Discovery, Machine};
use crate::worker::Worker;

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const EXIT_DISCOVERY_TIMEOUT: Duration = Duration::from_millis(500);
/// Smaller blobs, and smaller changes in free memory, do not affect scheduling and are not reported.
pub(crate) const SIGNIFICANT_BYTES: u64 = 32 << 20;

pub(crate) struct WorkerPool {
    devices: Vec<ReadyDevice>,
    context: Arc<AgentContext>,
    workers: HashMap<u64, Worker>,
    supervisors: JoinSet<(u64, Discovery)>,
    discoveries: JoinSet<Discovery>,
    memory_check: Interval,
    busy: watch::Sender<bool>,
}

impl WorkerPool {
    pub fn new(devices: Vec<ReadyDevice>, context: Arc<AgentContext>, busy: watch::Sender<bool>) -> Self {
        let mut memory_check = tokio::time::interval(MEMORY_CHECK_INTERVAL);
        memory_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            devices,
            context,
            workers: HashMap::new(),
            supervisors: JoinSet::new(),
            discoveries: JoinSet::new(),
            memory_check,
            busy,
        }
    }

    pub fn descriptions(&self) -> Vec<v1::Device> {
        self.devices.iter().map(|device| device.description.clone()).collect()
    }

    /// Maps each worker's id to the index of its device.
    pub fn workers(&self) -> HashMap<u64, u32> {
        self.workers.iter().map(|(&id, worker)| (id, worker.device as u32)).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn set_busy(&self, is_busy: bool) {
        self.busy.send_if_modified(|old| std::mem::replace(old, is_busy) != is_busy);
    }

    pub fn abort_all(&self) {
        self.workers.values().for_each(Worker::abort);
    }

    pub fn quarantine(&mut self, Quarantine { device, reason }: Quarantine) {
        if let Some(ReadyDevice { description, .. }) = self.devices.get_mut(device as usize) {
            tracing::warn!("{} is set aside: {}", description.id, printable(&reason));
            description.set_aside = reason;
        }
    }

    pub fn clear_quarantines(&mut self) {
        self.devices.iter_mut().for_each(|device| device.description.set_aside.clear());
    }

    pub fn dispatch(&mut self, command: Command) {
        let id = command.worker;
        if let Some(command::Body::Open(open)) = &command.body
            && let Some(device) = self.devices.get(open.device as usize)
        {
            tracing::info!("{} starts on job {}", device.description.id, printable(&open.job));
            let (worker, supervise) = Worker::start(id, open, device.clone(), self.context.clone());
            let is_card = device.is_card();
            self.supervisors.spawn(async move {
                supervise.await;
                (
                    id,
                    tokio::time::timeout(EXIT_DISCOVERY_TIMEOUT, discover_cards(is_card))
                        .await
                        .unwrap_or_default(),
                )
            });
            self.workers.insert(id, worker);
            self.set_busy(true);
        }
        match self.workers.get(&id) {
            Some(worker) => worker.deliver(command),
            None => {
                let fault = Fault { cause: "the agent has no such trainer".into(), ..Default::default() };
                self.context.report(id, report::Body::Fault(fault));
                self.context.report(id, report::Body::Exited(Empty {}));
            }
        }
    }

    /// Handles one trainer's exit or one check of free memory. It is called only while there is a connection,
    /// so a coordinator hears of the exit of every trainer that it was told of.
    pub async fn handle_next_event(&mut self) {
        tokio::select! {
            Some(Ok((id, found))) = self.supervisors.join_next() => {
                // The worker's results are sent again, since the connection may have been down the first
                // time.
                self.workers.remove(&id).inspect(|worker| worker.recap());
                self.set_busy(!self.is_idle());
                // Memory is reported before the exit, so that the next job is planned with what this one has
                // freed.
                self.report_memory(&found);
                self.context.report(id, report::Body::Exited(Empty {}));
            }
            _ = self.memory_check.tick(), if self.discoveries.is_empty() => {
                self.discoveries.spawn(discover_cards(self.devices.iter().any(ReadyDevice::is_card)));
            }
            Some(found) = self.discoveries.join_next() => self.report_memory(&found.unwrap_or_default()),
        }
    }

    fn report_memory(&mut self, found: &Discovery) {
        let is_idle = |index: usize| self.workers.values().all(|worker| worker.device != index);
        for (index, device) in self.devices.iter_mut().enumerate().filter(|(index, _)| is_idle(*index)) {
            let (usable_bytes, usable_host_bytes) = (device.usable_bytes(found), device.usable_host_bytes());
            let reported = &mut device.description;
            let change = usable_bytes
                .abs_diff(reported.usable_bytes)
                .max(usable_host_bytes.abs_diff(reported.usable_host_bytes));
            if change >= SIGNIFICANT_BYTES {
                (reported.usable_bytes, reported.usable_host_bytes) = (usable_bytes, usable_host_bytes);
                let memory = FreeMemory { device: index as u32, usable_bytes, usable_host_bytes };
                self.context.send(from_agent::Body::FreeMemory(memory));
            }
        }
    }
}

/// Runs discovery on a blocking thread: a driver may take long to answer, and no step should wait for it.
async fn discover_cards(has_cards: bool) -> Discovery {
    let discover = move || if has_cards { Machine::this().discover() } else { Discovery::default() };
    tokio::task::spawn_blocking(discover).await.unwrap_or_default()
}
