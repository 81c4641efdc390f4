//! Vast.ai's API (https://docs.vast.ai/api-reference).

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Client;
use crate::gpus::sustained_flops;
use crate::offer::{HOURS_IN_A_MONTH, MAX_GPUS, MIN_CUDA_VERSION};
use crate::{CallError, Launch, Machine, MachineOffer, Provider, Search};

/// A bid of exactly the minimum would lose to the next bidder at once.
const BID_MARGIN: f64 = 1.15;
const MAX_OFFERS: u32 = 500;
const MIN_RELIABILITY: f64 = 0.97;
/// A list that goes on for longer than this must have a loop.
const MAX_PAGES: usize = 400;

#[derive(Deserialize)]
struct Ask {
    id: u64,
    machine_id: Option<u64>,
    gpu_name: String,
    num_gpus: u32,
    /// This and `cpu_ram` are in MiB.
    gpu_ram: f64,
    cpu_ram: Option<f64>,
    /// The compute capability times 100.
    compute_cap: Option<u32>,
    /// The fp32 peak of all GPUs together, in TFLOP/s.
    total_flops: Option<f64>,
    dph_total: f64,
    min_bid: Option<f64>,
    /// For a gigabyte and a month.
    storage_cost: Option<f64>,
    /// In Mbit/s, as the guides say. The OpenAPI file says MB/s.
    inet_down: Option<f64>,
    /// These two are for a gigabyte.
    inet_down_cost: Option<f64>,
    inet_up_cost: Option<f64>,
}

impl Ask {
    fn into_offer(self, search: Search, is_spot: bool) -> Option<MachineOffer> {
        let disk_price =
            self.storage_cost.unwrap_or(0.0) * f64::from(search.disk_gigabytes) / HOURS_IN_A_MONTH;
        let bid = if is_spot { Some((self.min_bid? * BID_MARGIN * 1e3).ceil().max(1.0) / 1e3) } else { None };
        let flops =
            sustained_flops(&self.gpu_name, self.total_flops.map(|all| all / f64::from(self.num_gpus)));
        let bytes = |mebibytes: f64| (mebibytes * f64::from(1 << 20)) as u64;
        Some(MachineOffer {
            provider: Provider::Vast.into(),
            id: self.id.to_string(),
            host: self.machine_id.map(|id| id.to_string()).unwrap_or_default(),
            is_community: false,
            gpu: self.gpu_name,
            gpus: self.num_gpus,
            memory_bytes: bytes(self.gpu_ram),
            host_memory_bytes: self.cpu_ram.map(bytes),
            fp32_flops: flops.map(|[fp32, _]| fp32),
            half_flops: flops.map(|[_, half]| half),
            has_bf16: self.compute_cap.is_none_or(|capability| capability >= 800),
            price_per_hour: bid.map_or(self.dph_total, |bid| bid + disk_price),
            bid,
            download_bytes_per_second: self.inet_down.map(|megabits| megabits * 1e6 / 8.0),
            price_per_byte_in: self.inet_down_cost.unwrap_or(0.0) / 1e9,
            price_per_byte_out: self.inet_up_cost.unwrap_or(0.0) / 1e9,
        })
    }
}

pub(crate) async fn offers(client: &Client, search: Search) -> Result<Vec<MachineOffer>, CallError> {
    #[derive(Deserialize)]
    struct Answer {
        offers: Vec<Value>,
    }
    let mut offers = Vec::new();
    for is_spot in [false, true] {
        let mut query = json!({
            "verified": {"eq": true},
            "rentable": {"eq": true},
            "rented": {"eq": false},
            "gpu_arch": {"eq": "nvidia"},
            "cpu_arch": {"eq": "amd64"},
            "compute_cap": {"gte": 700},
            "cuda_max_good": {"gte": MIN_CUDA_VERSION},
            "reliability": {"gte": MIN_RELIABILITY},
            "num_gpus": {"lte": MAX_GPUS},
            "disk_space": {"gte": search.disk_gigabytes},
            "dph_total": {"lte": search.max_price_per_hour},
            "allocated_storage": search.disk_gigabytes,
            "order": [["dlperf_per_dphtotal", "desc"]],
            "limit": MAX_OFFERS,
        });
        // The default is on demand, which the guides and the OpenAPI file spell differently.
        if is_spot {
            query["type"] = "bid".into();
        }
        let answer: Answer =
            client.call(Method::POST, client.url_of(&["api", "v0", "bundles", ""], &[]), query).await?;
        // One host's incomplete offer must not hide the others.
        let asks = answer.offers.into_iter().filter_map(|ask| Ask::deserialize(ask).ok());
        offers.extend(asks.filter_map(|ask| ask.into_offer(search, is_spot)));
    }
    Ok(offers)
}

pub(crate) async fn create(client: &Client, launch: Launch) -> Result<String, CallError> {
    #[derive(Deserialize)]
    struct Answer {
        new_contract: u64,
    }
    let Launch { offer, label, image, disk_gigabytes, arguments, environment } = launch;
    // Every other `runtype` replaces the image's entry point. The guide insists that `env` is an object, although the
    // OpenAPI file has a string.
    let mut body = json!({"image": image, "label": label, "disk": disk_gigabytes, "runtype": "args", "args": arguments,
        "env": environment, "cancel_unavail": true});
    if let Some(bid) = offer.bid {
        body["price"] = bid.into();
    }
    let answer: Answer =
        client.call(Method::PUT, client.url_of(&["api", "v0", "asks", &offer.id, ""], &[]), body).await?;
    Ok(answer.new_contract.to_string())
}

pub(crate) async fn list(client: &Client) -> Result<Vec<Machine>, CallError> {
    #[derive(Deserialize)]
    struct Page {
        instances: Vec<Instance>,
        next_token: Option<String>,
    }
    #[derive(Deserialize)]
    struct Instance {
        id: u64,
        label: Option<String>,
        actual_status: Option<String>,
        dph_total: Option<f64>,
    }
    let (mut machines, mut after) = (Vec::new(), None::<String>);
    for _ in 0..MAX_PAGES {
        let query = after.as_deref().map(|token| ("after_token", token));
        let url = client.url_of(&["api", "v1", "instances", ""], query.as_slice());
        let page: Page = client.call(Method::GET, url, Value::Null).await?;
        let has_stopped =
            |status: &String| ["exited", "stopped", "frozen", "offline", "unknown"].contains(&&**status);
        machines.extend(page.instances.into_iter().map(|instance| Machine {
            id: instance.id.to_string(),
            label: instance.label.unwrap_or_default(),
            stopped_as: instance.actual_status.filter(has_stopped),
            price_per_hour: instance.dph_total,
        }));
        after = page.next_token;
        if after.is_none() {
            return Ok(machines);
        }
    }
    Err(CallError::Uncertain("Vast.ai's list of instances does not end".into()))
}

pub(crate) async fn delete(client: &Client, machine: &str) -> Result<(), CallError> {
    let url = client.url_of(&["api", "v0", "instances", machine, ""], &[]);
    let answer: Value = client.call(Method::DELETE, url, Value::Null).await?;
    match answer["success"].as_bool() {
        Some(true) => Ok(()),
        _ => Err(CallError::Uncertain("Vast.ai has not confirmed the deletion".into())),
    }
}
