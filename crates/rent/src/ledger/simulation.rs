//! Runs the ledger in virtual time against a provider, agents and a store that fail at random, and kills its coordinator
//! at any point between two writes or calls.

use std::collections::BTreeMap;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::answers::LIST_LAG_SECONDS;
use super::{Action, Ledger, Outlook};
use crate::*;

const SCHEDULES: u64 = 1000;
/// Faults happen until the first time. By the second, everything must have been deleted.
const SECONDS: (f64, f64) = (2500.0, 9000.0);
const MAX_PRICE_PER_HOUR: f64 = 3.0;

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Good,
    NeverJoins,
    FailsSelfTest,
    Slow,
}

struct Rented {
    machine: Machine,
    provider: Provider,
    /// Empty for a machine that no rental has made.
    rental: Rental,
    health: Health,
    listed_at: f64,
    boots_at: f64,
    /// When its agent deletes it, unless it is renewed.
    expires_at: f64,
}

struct Job {
    view: JobView,
    work_seconds: f64,
    pauses_at: f64,
    /// What the provider has billed, and the part of that during which the coordinator could not have deleted anything.
    billed: f64,
    unavoidable: f64,
    machines: usize,
}

struct Coordinator {
    ledger: Ledger,
    term: u32,
    /// A replaced coordinator goes on for a while before it notices.
    stops_at: f64,
}

type Answer = Box<dyn FnOnce(&mut Ledger, f64)>;

#[expect(clippy::large_enum_variant, reason = "few events wait at a time")]
enum Event {
    /// The call reaches the provider, even if its coordinator has died since.
    Call(Action, Option<(Rental, String)>),
    Answer(Answer),
}

struct Simulation<'a> {
    random: ChaCha8Rng,
    now: f64,
    term: u32,
    coordinators: Vec<Coordinator>,
    restarts_at: f64,
    store: BTreeMap<String, Rental>,
    store_fails_until: f64,
    provider_fails_until: f64,
    /// Until then the coordinator may still be catching up with an outage.
    excused_until: f64,
    rented: Vec<Rented>,
    labels: Vec<String>,
    jobs: BTreeMap<String, Job>,
    events: Vec<(f64, u32, Event)>,
    seen: &'a mut BTreeMap<&'static str, u32>,
}

impl Simulation<'_> {
    fn fault(&mut self, name: &'static str, chance: f64) -> bool {
        let happens = self.now < SECONDS.0 && self.random.random_bool(chance);
        *self.seen.entry(name).or_default() += u32::from(happens);
        happens
    }

    fn soon(&mut self, most: f64) -> f64 {
        self.now + self.random.random_range(0.0..most)
    }

    fn add_machine(&mut self, provider: Provider, label: &str, rental: Rental) -> String {
        self.labels.push(label.into());
        let id = self.labels.len().to_string();
        let mut health = Health::Good;
        for (name, bad) in [
            ("never joins", Health::NeverJoins),
            ("self-test", Health::FailsSelfTest),
            ("slow", Health::Slow),
        ] {
            health = if self.fault(name, 0.1) { bad } else { health };
        }
        let lag = if self.fault("listed late", 0.2) { LIST_LAG_SECONDS } else { 1.0 };
        let (listed_at, boots_at) = (self.soon(lag), self.soon(200.0));
        let machine = Machine { id: id.clone(), label: label.into(), stopped_as: None, price_per_hour: None };
        let runs_agent = health != Health::NeverJoins && !rental.name.is_empty();
        let boots_at = if runs_agent { boots_at.max(listed_at) } else { f64::INFINITY };
        self.rented.push(Rented {
            machine,
            provider,
            rental,
            health,
            listed_at,
            boots_at,
            expires_at: boots_at + MAX_UNATTENDED_SECONDS,
        });
        id
    }

    fn is_connected(&self, own: &Rented) -> bool {
        let leader = self.coordinators.iter().find(|coordinator| coordinator.term == self.term);
        let has_token = leader
            .and_then(|leader| leader.ledger.get(&own.rental.name))
            .is_some_and(|rental| rental.has_access(self.now));
        has_token && self.now >= own.boots_at && own.machine.stopped_as.is_none()
    }

    fn world(&self, is_leader: bool) -> World {
        let agent = |own: &Rented| AgentView {
            failure: (own.health == Health::FailsSelfTest).then(String::new),
            flops: vec![if own.health == Health::Slow { 1e12 } else { 1e14 }],
            is_busy: self.jobs[&own.rental.job].view.activity == Activity::Working,
        };
        let connected = self.rented.iter().filter(|own| is_leader && self.is_connected(own));
        World {
            now: self.now,
            providers: Provider::ALL.into(),
            max_price_per_hour: MAX_PRICE_PER_HOUR,
            start_seconds: 100.0,
            jobs: self.jobs.iter().map(|(id, job)| (id.clone(), job.view.clone())).collect(),
            agents: connected.map(|own| (own.rental.name.clone(), agent(own))).collect(),
        }
    }

    fn create(&mut self, rental: Rental, label: String) -> Result<String, CallError> {
        if self.fault("offer gone", 0.15) {
            return Err(CallError::Gone(String::new()));
        } else if self.fault("no funds", 0.03) {
            return Err(CallError::Refused(String::new()));
        } else if self.fault("create lost", 0.05) {
            return Err(CallError::Uncertain(String::new()));
        }
        assert!(!self.labels.contains(&label), "{label} is created twice");
        assert!(
            self.rented.iter().all(|other| other.rental.job != rental.job),
            "{} has two machines",
            rental.job
        );
        let price: f64 = self.rented.iter().map(|own| own.rental.price_per_hour()).sum();
        assert!(price + rental.price_per_hour() <= MAX_PRICE_PER_HOUR);
        self.jobs.get_mut(&rental.job).unwrap().machines += 1;
        let id = self.add_machine(rental.offer.provider(), &label, rental);
        if self.fault("create times out", 0.25) { Err(CallError::Uncertain(String::new())) } else { Ok(id) }
    }

    fn delete(&mut self, provider: Provider, id: &str) -> Result<(), CallError> {
        let is_it = |own: &Rented| own.provider == provider && own.machine.id == id;
        let position = self.rented.iter().position(is_it).ok_or(CallError::Gone(String::new()))?;
        assert!(
            self.rented.remove(position).machine.label.starts_with("coord-ours-"),
            "another's machine is deleted"
        );
        if self.fault("delete times out", 0.2) { Err(CallError::Uncertain(String::new())) } else { Ok(()) }
    }

    fn answer(&mut self, action: Action, launch: Option<(Rental, String)>) -> Event {
        let is_down = self.now < self.provider_fails_until;
        let up = if is_down { Err(CallError::Busy(String::new(), None)) } else { Ok(()) };
        Event::Answer(match (action, launch) {
            (Action::Create(name), Some((rental, label))) => {
                let outcome = up.and_then(|()| self.create(rental, label));
                Box::new(move |ledger, now| ledger.created(&name, outcome, now))
            }
            (Action::Delete { provider, machine }, _) => {
                let outcome = up.and_then(|()| self.delete(provider, &machine));
                Box::new(move |ledger, now| ledger.deleted(provider, &machine, outcome, now))
            }
            (Action::List(provider), _) => {
                let listed =
                    self.rented.iter().filter(|own| own.provider == provider && own.listed_at <= self.now);
                let outcome = up.map(|()| listed.map(|own| own.machine.clone()).collect());
                Box::new(move |ledger, now| ledger.listed(provider, outcome, now))
            }
            (other, _) => panic!("{other:?} is no call"),
        })
    }

    fn perform(&mut self, coordinator: &Coordinator, actions: Vec<Action>) {
        for action in actions {
            let (mut launch, mut delay) = (None, 2.0);
            match &action {
                Action::Create(name) => {
                    launch =
                        Some((coordinator.ledger.get(name).unwrap().clone(), coordinator.ledger.label(name)));
                    delay = if self.fault("slow create", 0.2) { 120.0 } else { delay };
                }
                Action::Delete { machine, .. } if coordinator.term != self.term => {
                    let is_known = coordinator.ledger.rentals().any(|rental| rental.machine == *machine);
                    assert!(is_known, "a replaced coordinator deletes its successor's machine");
                }
                Action::Delete { .. } | Action::List(_) => {}
                Action::Renew { name, seconds } => {
                    let renewed = self.rented.iter_mut().filter(|own| own.rental.name == *name);
                    renewed.for_each(|own| own.expires_at = self.now + seconds.min(MAX_UNATTENDED_SECONDS));
                    continue;
                }
                Action::Pause(job) if coordinator.term == self.term => {
                    let (at, job) = (self.soon(30.0), self.jobs.get_mut(job).unwrap());
                    *self.seen.entry("max_cost").or_default() += u32::from(job.pauses_at.is_infinite());
                    job.pauses_at = job.pauses_at.min(at);
                    continue;
                }
                _ => continue,
            }
            let at = self.soon(delay);
            self.events.push((at, coordinator.term, Event::Call(action, launch)));
        }
    }

    fn choose(&mut self, ledger: &mut Ledger, world: &World) {
        for (id, job) in world.jobs.iter().filter(|(_, job)| job.activity.wants_devices()) {
            let provider = *Provider::ALL.choose(&mut self.random).unwrap();
            let offer = MachineOffer {
                provider: provider.into(),
                id: self.random.random_range(0..20).to_string(),
                gpus: 1,
                half_flops: Some(1e14),
                price_per_hour: self.random.random_range(0.3..2.0),
                bid: self.random.random_bool(0.4).then_some(0.3),
                ..Default::default()
            };
            let mut offers = Vec::from_iter(ledger.refusal(provider).is_none().then_some(offer));
            ledger.retain_promising(&mut offers, id, job.since);
            let Some(offer) = offers.pop() else { continue };
            // The ledger is asked even if the job has a machine, as by a choice that arrives late.
            let name = self.random.random::<u64>().to_string();
            let outcome = ledger.request(
                Rental { name, job: id.clone(), offer, save_seconds: 45.0, ..Default::default() },
                world,
            );
            let is_stopped = matches!(ledger.outlook(id, job.since), Outlook::Stopped(_));
            if is_stopped || outcome == Err(Refusal::OverBudget) {
                self.jobs.get_mut(id).unwrap().pauses_at = self.now;
            }
        }
    }

    /// Returns whether the coordinator has survived.
    fn run_coordinator(&mut self, coordinator: &mut Coordinator, world: &World) -> bool {
        self.choose(&mut coordinator.ledger, world);
        let actions = coordinator.ledger.tick(world);
        self.perform(coordinator, actions);
        let Some(save) = coordinator.ledger.take_unsaved() else {
            return !self.fault("killed while idle", 0.001);
        };
        if self.fault("killed before a write", 0.03) {
            return false;
        }
        let is_acknowledged = coordinator.term == self.term && self.now >= self.store_fails_until;
        if is_acknowledged || coordinator.term == self.term && self.fault("a failed write is applied", 0.02) {
            for (name, rental) in save.records.clone() {
                self.store.remove(&name);
                self.store.extend(rental.map(|rental| (name, rental)));
            }
        }
        if !is_acknowledged {
            coordinator.ledger.save_failed(save);
            return true;
        } else if self.fault("killed after a write", 0.03) {
            return false;
        }
        let has_calls = !save.actions.is_empty();
        self.perform(coordinator, save.actions);
        !(has_calls && self.fault("killed during a call", 0.1))
    }

    fn run_machines(&mut self) {
        let is_excused = self.coordinators.is_empty() || self.now < self.provider_fails_until;
        self.excused_until = if is_excused { self.now + LIST_LAG_SECONDS } else { self.excused_until };
        for position in 0..self.rented.len() {
            if self.rented[position].rental.offer.bid.is_some() && self.fault("outbid", 0.001) {
                self.rented[position].machine.stopped_as = Some("stopped".into());
            }
        }
        let works = |own: &&Rented| own.health == Health::Good && self.is_connected(own);
        let working = Vec::from_iter(self.rented.iter().filter(works).map(|own| own.rental.job.clone()));
        for own in &self.rented {
            let Some(job) = self.jobs.get_mut(&own.rental.job) else { continue };
            job.billed += own.rental.price_per_hour() / 3600.0;
            job.unavoidable +=
                f64::from(self.now < self.excused_until) * own.rental.price_per_hour() / 3600.0;
        }
        let (now, can_call) = (self.now, self.now >= self.provider_fails_until);
        let has_expired =
            |own: &mut Rented| can_call && now >= own.expires_at && own.machine.stopped_as.is_none();
        *self.seen.entry("deleted by its agent").or_default() +=
            self.rented.extract_if(.., has_expired).count() as u32;
        for id in Vec::from_iter(self.jobs.keys().cloned()) {
            let is_cancelled = self.fault("cancelled", 0.0002);
            let job = self.jobs.get_mut(&id).unwrap();
            job.work_seconds -= f64::from(working.contains(&id));
            job.view.activity = match job.view.activity {
                at_rest @ (Activity::Ended | Activity::Paused) => at_rest,
                _ if job.work_seconds <= 0.0 || is_cancelled => Activity::Ended,
                _ if now >= job.pauses_at => Activity::Paused,
                _ if working.contains(&id) => Activity::Working,
                _ => Activity::Queued,
            };
        }
    }

    fn step(&mut self) {
        self.now += 1.0;
        if self.fault("provider down", 0.001) {
            self.provider_fails_until = self.soon(300.0);
        } else if self.fault("store down", 0.001) {
            self.store_fails_until = self.soon(200.0);
        } else if self.fault("failover", 0.001) {
            let stops_at = self.soon(300.0);
            self.coordinators.iter_mut().for_each(|old| old.stops_at = old.stops_at.min(stops_at));
            (self.term, self.restarts_at) = (self.term + 1, self.now);
        }
        if self.now >= self.restarts_at {
            let ledger = Ledger::new("ours", self.store.values().cloned());
            self.coordinators.push(Coordinator { ledger, term: self.term, stops_at: f64::INFINITY });
            self.restarts_at = f64::INFINITY;
        }
        let now = self.now;
        for (_, term, event) in Vec::from_iter(self.events.extract_if(.., |(at, ..)| *at <= now)) {
            match event {
                Event::Call(action, launch) => {
                    let event = (self.soon(2.0), term, self.answer(action, launch));
                    self.events.push(event);
                }
                Event::Answer(answer) => {
                    if let Some(coordinator) = self.coordinators.iter_mut().find(|own| own.term == term) {
                        answer(&mut coordinator.ledger, now);
                    }
                }
            }
        }
        let worlds = Vec::from_iter(self.coordinators.iter().map(|own| self.world(own.term == self.term)));
        for (mut coordinator, world) in std::mem::take(&mut self.coordinators).into_iter().zip(worlds) {
            if now < coordinator.stops_at && self.run_coordinator(&mut coordinator, &world) {
                self.coordinators.push(coordinator);
            } else if coordinator.term == self.term {
                let most = if self.fault("long outage", 0.2) { 1500.0 } else { 10.0 };
                (self.term, self.restarts_at) = (self.term + 1, self.soon(most));
            }
        }
        self.run_machines();
    }

    fn is_at_rest(&self) -> bool {
        self.now > SECONDS.0
            && self.jobs.values().all(|job| !job.view.activity.wants_devices())
            && self.store.values().all(|rental| !rental.is_open())
            && self.events.iter().all(|(.., event)| !matches!(event, Event::Call(Action::Create(_), _)))
            && self.rented.iter().all(|own| !own.machine.label.starts_with("coord-ours-"))
    }
}

fn simulate(seed: u64, seen: &mut BTreeMap<&'static str, u32>) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut job = |number: u32| {
        let max_cost = random.random_range(0.1..1.2);
        let view = JobView {
            activity: Activity::Queued,
            may_spend: true,
            since: 0.0,
            max_cost,
            own_cost: 0.0,
            own_price_per_hour: 0.0,
        };
        let work_seconds = random.random_range(10.0..1200.0);
        (
            number.to_string(),
            Job { view, work_seconds, pauses_at: f64::INFINITY, billed: 0.0, unavoidable: 0.0, machines: 0 },
        )
    };
    let jobs = (0..3).map(&mut job).collect();
    let (coordinators, store, rented, labels, events) = Default::default();
    let mut simulation = Simulation {
        random,
        now: 0.0,
        term: 0,
        coordinators,
        restarts_at: 0.0,
        store,
        store_fails_until: 0.0,
        provider_fails_until: 0.0,
        excused_until: 0.0,
        rented,
        labels,
        jobs,
        events,
        seen,
    };
    // The last is a machine whose record was lost with a restored backup.
    for (provider, label) in
        [(Provider::Vast, ""), (Provider::RunPod, "coord-theirs-1"), (Provider::Vast, "coord-ours-lost")]
    {
        simulation.add_machine(provider, label, Rental::default());
    }
    while !simulation.is_at_rest() {
        assert!(
            simulation.now < SECONDS.1,
            "schedule {seed} leaves a machine, an open rental or a waiting job"
        );
        simulation.step();
    }
    assert_eq!(simulation.rented.len(), 2);
    for job in simulation.jobs.values() {
        assert!(job.billed <= job.view.max_cost + job.unavoidable, "schedule {seed} overspends");
        *simulation.seen.entry("finished").or_default() += u32::from(job.work_seconds <= 0.0);
        *simulation.seen.entry("replaced").or_default() += u32::from(job.machines > 1);
    }
}

#[test]
fn a_thousand_schedules_leave_no_orphan_and_no_double_rental() {
    let mut seen = BTreeMap::new();
    (0..SCHEDULES).for_each(|seed| simulate(seed, &mut seen));
    assert!(seen.len() == 25 && seen.values().all(|&count| count >= 50), "{seen:#?}");
}
