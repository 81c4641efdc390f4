//! The agent's devices, and the trainer on each that has one. They outlast its connections.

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

const MEMORY_CHECK: Duration = Duration::from_secs(5);
const LAST_LOOK: Duration = Duration::from_millis(500);
/// Smaller blobs, and smaller changes in free memory, decide no plan.
pub(crate) const NOTABLE_BYTES: u64 = 32 << 20;

pub(crate) struct WorkerPool {
    devices: Vec<ReadyDevice>,
    context: Arc<AgentContext>,
    workers: HashMap<u64, Worker>,
    lives: JoinSet<(u64, Discovery)>,
    looks: JoinSet<Discovery>,
    memory_check: Interval,
    busy: watch::Sender<bool>,
}

impl WorkerPool {
    pub fn new(devices: Vec<ReadyDevice>, context: Arc<AgentContext>, busy: watch::Sender<bool>) -> Self {
        let mut memory_check = tokio::time::interval(MEMORY_CHECK);
        memory_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            devices,
            context,
            workers: HashMap::new(),
            lives: JoinSet::new(),
            looks: JoinSet::new(),
            memory_check,
            busy,
        }
    }

    pub fn descriptions(&self) -> Vec<v1::Device> {
        self.devices.iter().map(|device| device.description.clone()).collect()
    }

    /// Each with its device's position.
    pub fn workers(&self) -> HashMap<u64, u32> {
        self.workers.iter().map(|(&id, worker)| (id, worker.device as u32)).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn announce(&self, is_busy: bool) {
        self.busy.send_if_modified(|said| std::mem::replace(said, is_busy) != is_busy);
    }

    pub fn abort_all(&self) {
        self.workers.values().for_each(Worker::abort);
    }

    pub fn set_aside(&mut self, Quarantine { device, reason }: Quarantine) {
        if let Some(ReadyDevice { description, .. }) = self.devices.get_mut(device as usize) {
            tracing::warn!("{} is set aside: {}", description.id, printable(&reason));
            description.set_aside = reason;
        }
    }

    pub fn take_back_devices(&mut self) {
        self.devices.iter_mut().for_each(|device| device.description.set_aside.clear());
    }

    pub fn obey(&mut self, command: Command) {
        let id = command.worker;
        if let Some(command::Body::Open(open)) = &command.body
            && let Some(device) = self.devices.get(open.device as usize)
        {
            tracing::info!("{} starts on job {}", device.description.id, printable(&open.job));
            let (worker, life) = Worker::start(id, open, device.clone(), self.context.clone());
            let is_card = device.is_card();
            self.lives.spawn(async move {
                life.await;
                (id, tokio::time::timeout(LAST_LOOK, look_at_cards(is_card)).await.unwrap_or_default())
            });
            self.workers.insert(id, worker);
            self.announce(true);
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

    /// Deals with one thing that has happened by itself. It is called only while there is a
    /// connection, so a coordinator hears of the exit of every trainer that it was told of.
    pub async fn tend(&mut self) {
        tokio::select! {
            Some(Ok((id, found))) = self.lives.join_next() => {
                // Again, since the connection may have been down when it was first said.
                self.workers.remove(&id).inspect(|worker| worker.recap());
                self.announce(!self.is_idle());
                // First, so that the next job is planned with the memory that this one gave back.
                self.report_memory(&found);
                self.context.report(id, report::Body::Exited(Empty {}));
            }
            _ = self.memory_check.tick(), if self.looks.is_empty() => {
                self.looks.spawn(look_at_cards(self.devices.iter().any(ReadyDevice::is_card)));
            }
            Some(found) = self.looks.join_next() => self.report_memory(&found.unwrap_or_default()),
        }
    }

    fn report_memory(&mut self, found: &Discovery) {
        let is_idle = |index: usize| self.workers.values().all(|worker| worker.device != index);
        for (index, device) in self.devices.iter_mut().enumerate().filter(|(index, _)| is_idle(*index)) {
            let usable_bytes = device.usable_bytes(found);
            if usable_bytes.abs_diff(device.description.usable_bytes) >= NOTABLE_BYTES {
                device.description.usable_bytes = usable_bytes;
                self.context
                    .send(from_agent::Body::FreeMemory(FreeMemory { device: index as u32, usable_bytes }));
            }
        }
    }
}

/// On a thread of its own: a driver may take long to answer, and no step should wait for it.
async fn look_at_cards(has_cards: bool) -> Discovery {
    let look = move || if has_cards { Machine::this().discover() } else { Discovery::default() };
    tokio::task::spawn_blocking(look).await.unwrap_or_default()
}
