//! A stand-in for Vast.ai and RunPod at one address. It follows their OpenAPI files, and its machines are real agents on the CPU.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::support::{Daemon, TestDir, wait_for};

pub const KEY: &str = "the-accounts-secret-key";
pub const IMAGE: &str = "registry.example/coord/agent-cuda:1";
/// With this many machines of other clusters, Vast.ai lists ours on its second page.
const FOREIGN_MACHINES: usize = 26;
const PAGE: usize = 25;
/// Vast.ai refuses a call that comes sooner than this after the last of its kind.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Vast,
    RunPod,
}

/// What happens at one create.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    TooManyRequests,
    OfferVanishes,
    /// The machine is created, and the answer never comes.
    TimesOut,
    NeverStarts,
    BrokenGpu,
    /// Its agent waits only this many seconds for a lost coordinator.
    Impatient(u32),
}

pub struct Machine {
    pub id: String,
    pub label: String,
    pub offer: String,
    pub environment: BTreeMap<String, String>,
    pub is_spot: bool,
    /// `"account"` or `"itself"`, by the key that was used.
    pub deleted_by: Option<&'static str>,
    is_stopped: bool,
    price_per_hour: f64,
    earlier_bill: f64,
    priced_at: Instant,
    agent: Option<Daemon>,
}

impl Machine {
    fn new(id: usize, label: &str) -> Self {
        Self {
            id: id.to_string(),
            label: label.into(),
            offer: String::new(),
            environment: BTreeMap::new(),
            is_spot: false,
            deleted_by: None,
            is_stopped: false,
            price_per_hour: 0.0,
            earlier_bill: 0.0,
            priced_at: Instant::now(),
            agent: None,
        }
    }

    pub fn bill(&self) -> f64 {
        self.earlier_bill + self.price_per_hour * self.priced_at.elapsed().as_secs_f64() / 3600.0
    }

    pub fn set_price(&mut self, price_per_hour: f64) {
        (self.earlier_bill, self.priced_at, self.price_per_hour) =
            (self.bill(), Instant::now(), price_per_hour);
    }

    /// As when a spot machine is outbid.
    pub fn stop(&mut self) {
        (self.is_stopped, self.agent) = (true, None);
    }

    /// The name of its rental and its agent.
    pub fn name(&self) -> String {
        self.label.splitn(3, '-').nth(2).unwrap().into()
    }
}

pub struct Gpu {
    pub name: &'static str,
    /// Only Vast.ai states it.
    pub teraflops: f64,
    pub price_per_hour: f64,
}

pub struct Account {
    /// An offer's id is its position.
    pub offers: Vec<Option<Gpu>>,
    pub faults: VecDeque<Fault>,
    /// Those that were created through the API, in that order.
    pub machines: Vec<Machine>,
    pub others: Vec<Machine>,
    pub refused_calls: usize,
    last_calls: HashMap<String, Instant>,
    dir: TestDir,
}

pub struct StandIn {
    provider: Provider,
    url: String,
    account: Arc<Mutex<Account>>,
    _stop: tokio::sync::oneshot::Sender<()>,
}

impl StandIn {
    /// It offers five machines whose speed one core exceeds, the cheapest first.
    pub fn start(provider: Provider, faults: &[Fault]) -> Self {
        let names = ["Test 1", "Test 2", "Test 3", "Test 4", "Test 5"].into_iter().zip(5..);
        let account = Arc::new(Mutex::new(Account {
            offers: names
                .map(|(name, cents)| {
                    Some(Gpu { name, teraflops: 0.004, price_per_hour: f64::from(cents) / 100.0 })
                })
                .collect(),
            faults: faults.iter().copied().collect(),
            machines: Vec::new(),
            others: (0..FOREIGN_MACHINES)
                .map(|id| Machine::new(id, ["", "coord-0123456789ab-vast-1"][id % 2]))
                .collect(),
            refused_calls: 0,
            last_calls: HashMap::new(),
            dir: TestDir::new(),
        }));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (url, (stop, stopped)) =
            (format!("http://{}", listener.local_addr().unwrap()), tokio::sync::oneshot::channel());
        let router = axum::Router::new().fallback(handle).with_state(account.clone());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let serving = axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), router);
                tokio::select! { _ = serving.into_future() => {}, _ = stopped => {} }
            });
        });
        Self { provider, url, account, _stop: stop }
    }

    /// For `coord serve`.
    pub fn options(&self) -> String {
        let (name, url) = (format!("{:?}", self.provider).to_uppercase(), &self.url);
        format!("{name}_API_KEY={KEY} {name}_URL={url} --rent-limit 200 --rent-image {IMAGE}")
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }

    /// Returns the name of the machine that is created as this one, counted from 0.
    pub fn wait_for_machine(&self, position: usize) -> String {
        wait_for("a machine", || self.account().machines.get(position).map(Machine::name))
    }

    /// Returns the whole bill.
    pub fn wait_until_nothing_is_rented(&self) -> f64 {
        wait_for("the deletions", || {
            self.account().machines.iter().all(|machine| machine.deleted_by.is_some()).then_some(())
        });
        assert!(self.account().others[..FOREIGN_MACHINES].iter().all(|machine| machine.deleted_by.is_none()));
        self.account().machines.iter().map(Machine::bill).sum()
    }

    /// Adds a machine that the API did not create.
    pub fn add(&self, label: &str) {
        let mut account = self.account();
        let id = account.others.len();
        account.others.push(Machine::new(id, label));
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.account.lock().into_iter().for_each(|mut account| account.machines.clear());
    }
}

fn answer(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), axum::Json(body)).into_response()
}

fn problem(provider: Provider, status: u16, text: &str) -> Response {
    match provider {
        Provider::Vast if status == 429 => (StatusCode::TOO_MANY_REQUESTS, text.to_owned()).into_response(),
        Provider::Vast => answer(status, json!({"success": false, "error": "invalid_args", "msg": text})),
        Provider::RunPod => (
            [("retry-after", "1")],
            answer(status, json!({"title": "Error", "status": status, "detail": text})),
        )
            .into_response(),
    }
}

async fn handle(
    State(account): State<Arc<Mutex<Account>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let key = headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let response = account.lock().unwrap().route(
        &method,
        &uri,
        key.unwrap_or_default(),
        serde_json::from_slice(&body).unwrap_or_default(),
    );
    match response {
        Some(response) => response,
        None => std::future::pending().await,
    }
}

impl Account {
    fn route(&mut self, method: &Method, uri: &Uri, key: &str, body: Value) -> Option<Response> {
        let provider = if uri.path().starts_with("/api/") { Provider::Vast } else { Provider::RunPod };
        let (path, query) = (Vec::from_iter(uri.path().split('/').skip(1)), uri.query().unwrap_or_default());
        if key != KEY && method != Method::DELETE {
            return Some(problem(
                provider,
                if provider == Provider::Vast { 404 } else { 401 },
                &format!("Invalid user key {key}"),
            ));
        } else if provider == Provider::Vast {
            let kind = format!("{key} {method} {:?}", path.get(2));
            if self.last_calls.get(&kind).is_some_and(|last| last.elapsed() < MIN_INTERVAL) {
                self.refused_calls += 1;
                return Some(problem(provider, 429, "API requests too frequent"));
            }
            self.last_calls.insert(kind, Instant::now());
        }
        Some(match (method.as_str(), &path[..]) {
            ("POST", ["api", "v0", "bundles", ""]) => self.vast_offers(&body),
            ("PUT", ["api", "v0", "asks", offer, ""]) => return self.vast_create(offer, &body),
            ("GET", ["api", "v1", "instances", ""]) => self.vast_list(query),
            ("GET", ["v2", "catalog", "gpus"]) => self.runpod_offers(query),
            ("POST", ["v2", "pods"]) => return self.runpod_create(&body),
            ("GET", ["v2", "pods"]) => self.runpod_list(),
            ("DELETE", ["api", "v0", "instances", id, ""] | ["v2", "pods", id]) => {
                self.delete(provider, id, key)
            }
            _ => problem(provider, 404, "no such route"),
        })
    }

    fn on_offer(&self) -> impl Iterator<Item = (usize, &Gpu)> {
        self.offers.iter().enumerate().filter_map(|(id, gpu)| Some((id, gpu.as_ref()?)))
    }

    fn existing(&self) -> impl Iterator<Item = &Machine> {
        self.others.iter().chain(&self.machines).filter(|machine| machine.deleted_by.is_none())
    }

    fn vast_offers(&self, query: &Value) -> Response {
        let offer = |(id, gpu): (usize, &Gpu)| {
            let min_bid = gpu.price_per_hour / 2.0;
            json!({"id": id, "machine_id": 900 + id, "gpu_name": gpu.name, "num_gpus": 1, "gpu_ram": 24564, "cpu_ram": 64000,
                "compute_cap": 890, "total_flops": gpu.teraflops, "min_bid": min_bid, "storage_cost": 0.1, "inet_down": 800.5,
                "dph_total": if query["type"] == "bid" { min_bid } else { gpu.price_per_hour }, "inet_down_cost": 0.0, "inet_up_cost": null})
        };
        answer(
            200,
            json!({"offers": Value::from_iter(self.on_offer().map(offer).chain([json!({"id": 99, "gpu_name": null})]))}),
        )
    }

    fn runpod_offers(&self, query: &str) -> Response {
        if !query.contains("include=AVAILABILITY") || !query.contains("product=POD") {
            return problem(Provider::RunPod, 400, "include and product need each other");
        }
        let offer = |(_, gpu): (usize, &Gpu)| {
            json!({"id": format!("NVIDIA {}", gpu.name), "name": gpu.name, "pool": null, "manufacturer": "NVIDIA", "memory": 24,
                "secure": true, "community": false, "price": {"secure": gpu.price_per_hour, "community": 0},
                "maxCount": {"secure": 1, "community": 0}, "availability": if query.contains("COMMUNITY") { "NONE" } else { "LOW" }})
        };
        answer(200, json!({"gpus": Value::from_iter(self.on_offer().map(offer))}))
    }

    fn vast_list(&self, query: &str) -> Response {
        let after = query
            .strip_prefix("after_token=")
            .and_then(|token| token.strip_suffix("%3D")?.parse::<u64>().ok());
        let rest = Vec::from_iter(self.existing().filter(|machine| machine.id.parse().ok() > after));
        let instance = |machine: &&Machine| {
            let running = machine.agent.as_ref().map(|_| "running");
            json!({"id": machine.id.parse::<u64>().unwrap(), "label": Some(&machine.label).filter(|label| !label.is_empty()),
                "actual_status": if machine.is_stopped { Some("stopped") } else { running }, "dph_total": machine.price_per_hour})
        };
        let next = rest.get(PAGE).map(|_| format!("{}=", rest[PAGE - 1].id));
        answer(
            200,
            json!({"success": true, "next_token": next, "instances": Value::from_iter(rest.iter().take(PAGE).map(instance))}),
        )
    }

    fn runpod_list(&self) -> Response {
        let pod = |machine: &Machine| {
            let running = if machine.agent.is_some() { "RUNNING" } else { "PROVISIONING" };
            json!({"id": machine.id, "name": machine.label, "status": if machine.is_stopped { "EXITED" } else { running }, "cost": machine.price_per_hour})
        };
        answer(200, json!({"pods": Value::from_iter(self.existing().map(pod))}))
    }

    fn vast_create(&mut self, offer: &str, body: &Value) -> Option<Response> {
        let arguments: Vec<String> = serde_json::from_value(body["args"].clone()).unwrap_or_default();
        if body["runtype"] != "args" || !body["disk"].is_number() {
            return Some(problem(Provider::Vast, 400, "the entry point would be replaced by SSH"));
        }
        self.create(Provider::Vast, offer.parse().ok(), body, &body["label"], arguments)
    }

    fn runpod_create(&mut self, body: &Value) -> Option<Response> {
        let known = ["name", "image", "args", "env", "disk", "cloud", "gpu"];
        if !body.as_object().unwrap().keys().all(|key| known.contains(&&**key))
            || !body["gpu"]["minCudaVersion"].is_string()
        {
            return Some(problem(Provider::RunPod, 422, "the body does not match the contract"));
        }
        let offer = self
            .on_offer()
            .find(|(_, gpu)| body["gpu"]["id"] == format!("NVIDIA {}", gpu.name))
            .map(|(id, _)| id);
        let arguments = body["args"].as_str().unwrap_or_default().split(' ').map(Into::into).collect();
        self.create(Provider::RunPod, offer, body, &body["name"], arguments)
    }

    fn create(
        &mut self,
        provider: Provider,
        offer: Option<usize>,
        body: &Value,
        label: &Value,
        mut arguments: Vec<String>,
    ) -> Option<Response> {
        let (fault, id) = (self.faults.pop_front(), 1000 + self.machines.len());
        if fault == Some(Fault::TooManyRequests) {
            self.refused_calls += 1;
            return Some(problem(provider, 429, "too many requests"));
        }
        let stock = offer.and_then(|offer| self.offers.get_mut(offer));
        let Some(gpu) = stock.and_then(|stock| {
            stock.take_if(|_| fault == Some(Fault::OfferVanishes));
            stock.as_ref()
        }) else {
            return Some(problem(
                provider,
                if provider == Provider::Vast { 410 } else { 400 },
                "no_such_ask: no capacity",
            ));
        };
        let mut machine = Machine::new(id, label.as_str().unwrap());
        (machine.offer, machine.is_spot) = (gpu.name.into(), body["price"].is_number());
        machine.price_per_hour = body["price"].as_f64().unwrap_or(gpu.price_per_hour);
        machine.environment = serde_json::from_value(body["env"].clone()).unwrap();
        if let Some(Fault::Impatient(seconds)) = fault {
            let flag = arguments.iter().position(|word| word == "--delete-after").unwrap();
            arguments[flag + 1] = format!("{seconds}s");
        }
        let mut command = self
            .dir
            .command(&format!("{} --device cpu --threads 1 --duty 30% --data-dir {id}", arguments.join(" ")));
        let names = if provider == Provider::Vast {
            ["CONTAINER_ID", "CONTAINER_API_KEY"]
        } else {
            ["RUNPOD_POD_ID", "RUNPOD_API_KEY"]
        };
        command
            .envs(&machine.environment)
            .envs(names.into_iter().zip([id.to_string(), format!("key-of-{id}")]));
        command.envs((fault == Some(Fault::BrokenGpu)).then_some(("COORD_TRAINER", "false")));
        machine.agent = (fault != Some(Fault::NeverStarts) && body["image"] == IMAGE)
            .then(|| Daemon::start(&mut command));
        self.machines.push(machine);
        (fault != Some(Fault::TimesOut)).then(|| match provider {
            Provider::Vast => answer(200, json!({"success": true, "new_contract": id})),
            Provider::RunPod => {
                answer(201, json!({"id": id.to_string(), "name": label, "status": "PROVISIONING"}))
            }
        })
    }

    fn delete(&mut self, provider: Provider, id: &str, key: &str) -> Response {
        let mut all = self.others.iter_mut().chain(&mut self.machines);
        let Some(machine) = all.find(|machine| machine.id == id && machine.deleted_by.is_none()) else {
            return problem(provider, 404, "Instance not found");
        };
        machine.deleted_by = match key {
            KEY => Some("account"),
            own if own == format!("key-of-{id}") => Some("itself"),
            _ => return problem(provider, 401, "Unauthorized"),
        };
        machine.set_price(0.0);
        machine.stop();
        match provider {
            Provider::Vast => answer(200, json!({"success": true, "msg": "Instance destroyed successfully"})),
            Provider::RunPod => StatusCode::NO_CONTENT.into_response(),
        }
    }
}
