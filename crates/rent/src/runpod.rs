//! RunPod's API, version 2 (https://docs.runpod.io/api-reference-v2). It has no spot pods, and traffic is free.

use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::client::Client;
use crate::gpus::sustained_flops;
use crate::offer::{HOURS_IN_A_MONTH, MAX_GPUS, MIN_CUDA_VERSION};
use crate::{CallError, Launch, Machine, MachineOffer, Provider, Search};

/// For a gigabyte of container disk and a month. The catalogue does not have it.
const DISK_PRICE: f64 = 0.10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GpuType {
    id: String,
    name: Option<String>,
    manufacturer: Option<String>,
    /// In GiB.
    memory: u32,
    price: ByCloud<f64>,
    max_count: ByCloud<u32>,
    availability: Option<String>,
}

#[derive(Deserialize)]
struct ByCloud<T> {
    secure: Option<T>,
    community: Option<T>,
}

impl<T: Copy + Default> ByCloud<T> {
    fn of(&self, is_community: bool) -> T {
        if is_community { self.community } else { self.secure }.unwrap_or_default()
    }
}

fn cloud(is_community: bool) -> &'static str {
    if is_community { "COMMUNITY" } else { "SECURE" }
}

impl GpuType {
    fn offers(&self, search: Search, is_community: bool) -> Vec<MachineOffer> {
        let (price, flops) = (self.price.of(is_community), sustained_flops(&self.id, None));
        // A MIG slice has an unknown part of its card's speed.
        let is_usable = self.manufacturer.as_deref().is_none_or(|maker| maker == "NVIDIA")
            && self.availability.as_deref() != Some("NONE")
            && !self.id.contains("MIG")
            && price > 0.0;
        let offer = |gpus| MachineOffer {
            provider: Provider::RunPod.into(),
            id: self.id.clone(),
            is_community,
            gpu: self.name.clone().unwrap_or(self.id.clone()),
            gpus,
            memory_bytes: u64::from(self.memory) << 30,
            fp32_flops: flops.map(|[fp32, _]| fp32),
            half_flops: flops.map(|[_, half]| half),
            has_bf16: !self.id.contains("Tesla"),
            price_per_hour: price * f64::from(gpus)
                + DISK_PRICE * f64::from(search.disk_gigabytes) / HOURS_IN_A_MONTH,
            ..Default::default()
        };
        (1..=self.max_count.of(is_community).min(MAX_GPUS)).filter(|_| is_usable).map(offer).collect()
    }
}

pub(crate) async fn offers(client: &Client, search: Search) -> Result<Vec<MachineOffer>, CallError> {
    #[derive(Deserialize)]
    struct Answer {
        gpus: Vec<Value>,
    }
    let (mut offers, cuda) = (Vec::new(), MIN_CUDA_VERSION.to_string());
    for is_community in [false, true] {
        let query = [
            ("include", "AVAILABILITY"),
            ("product", "POD"),
            ("cloud", cloud(is_community)),
            ("minCudaVersion", &cuda),
        ];
        let url = client.url_of(&["v2", "catalog", "gpus"], &query);
        let answer: Answer = client.call(Method::GET, url, Value::Null).await?;
        let types = answer.gpus.into_iter().filter_map(|gpu| GpuType::deserialize(gpu).ok());
        offers.extend(types.flat_map(|gpu| gpu.offers(search, is_community)));
    }
    Ok(offers)
}

pub(crate) async fn create(client: &Client, launch: Launch) -> Result<String, CallError> {
    #[derive(Deserialize)]
    struct Answer {
        id: String,
    }
    let Launch { offer, label, image, disk_gigabytes, arguments, environment } = launch;
    let body = json!({"name": label, "image": image, "args": arguments.join(" "), "env": environment,
        "disk": disk_gigabytes, "cloud": cloud(offer.is_community),
        "gpu": {"id": offer.id, "count": offer.gpus, "minCudaVersion": MIN_CUDA_VERSION.to_string()}});
    client.call(Method::POST, client.url_of(&["v2", "pods"], &[]), body).await.map(|answer: Answer| answer.id)
}

pub(crate) async fn list(client: &Client) -> Result<Vec<Machine>, CallError> {
    #[derive(Deserialize)]
    struct Answer {
        pods: Vec<Pod>,
    }
    #[derive(Deserialize)]
    struct Pod {
        id: String,
        name: Option<String>,
        status: String,
        cost: Option<f64>,
    }
    let answer: Answer = client.call(Method::GET, client.url_of(&["v2", "pods"], &[]), Value::Null).await?;
    let machine = |pod: Pod| Machine {
        id: pod.id,
        label: pod.name.unwrap_or_default(),
        stopped_as: ["EXITED", "ERROR"].contains(&&*pod.status).then(|| pod.status.to_lowercase()),
        price_per_hour: pod.cost,
    };
    Ok(answer.pods.into_iter().filter(|pod| pod.status != "TERMINATED").map(machine).collect())
}

pub(crate) async fn delete(client: &Client, machine: &str) -> Result<(), CallError> {
    client
        .call(Method::DELETE, client.url_of(&["v2", "pods", machine], &[]), Value::Null)
        .await
        .map(|IgnoredAny| ())
}
