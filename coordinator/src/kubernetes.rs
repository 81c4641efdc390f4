//! Keeps a token in a Kubernetes Secret, through the pod's own service account.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Certificate, Client, Method};
use serde_json::{Value, json};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The Secret must exist. Its key is `token`.
pub struct Secret(pub String);

impl Secret {
    pub async fn read(&self) -> Result<String> {
        let encoded = self.call(Method::GET, Value::Null).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(encoded["data"]["token"].as_str().unwrap_or_default())?)?)
    }

    pub async fn write(&self, token: &str) -> Result<()> {
        self.call(Method::PATCH, json!({"stringData": {"token": token}})).await.map(drop)
    }

    async fn call(&self, method: Method, patch: Value) -> Result<Value> {
        let call = async {
            let account = env::var_os("COORD_SERVICE_ACCOUNT").map_or(SERVICE_ACCOUNT.into(), PathBuf::from);
            let file = |name: &str| {
                fs::read_to_string(account.join(name))
                    .with_context(|| format!("cannot read {}", account.join(name).display()))
            };
            let [host, port] = ["HOST", "PORT"].map(|part| {
                env::var(format!("KUBERNETES_SERVICE_{part}"))
                    .context("the coordinator is not running in a Kubernetes pod")
            });
            let host = host.map(|host| if host.contains(':') { format!("[{host}]") } else { host })?;
            let url = format!(
                "https://{host}:{}/api/v1/namespaces/{}/secrets/{}",
                port?,
                file("namespace")?.trim(),
                self.0
            );
            let authorities = Certificate::from_pem_bundle(file("ca.crt")?.as_bytes())?;
            let client = Client::builder()
                .tls_certs_only(authorities)
                .no_proxy()
                .timeout(Duration::from_secs(10))
                .build()?;
            let mut request = client.request(method, url).bearer_auth(file("token")?.trim());
            if !patch.is_null() {
                request =
                    request.header("content-type", "application/merge-patch+json").body(patch.to_string());
            }
            anyhow::Ok(serde_json::from_slice(&request.send().await?.error_for_status()?.bytes().await?)?)
        };
        call.await.with_context(|| {
            format!("cannot use the Secret {}; it must exist, and the pod may get and patch it", self.0)
        })
    }
}
