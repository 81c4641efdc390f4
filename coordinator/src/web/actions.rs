//! What the dashboard's buttons do. Each is one of the gRPC calls, with that call's roles and limits.

use axum::extract::State;
use axum::{Extension, Json};
use coord_proto::v1::fleet_server::Fleet;
use coord_proto::v1::jobs_server::Jobs;
use coord_proto::v1::rentals_server::Rentals;
use coord_proto::v1::tokens_server::Tokens;
use coord_proto::v1::{
    CreateTokenRequest, DrainRequest, EndRentalRequest, JobRequest, RerunRequest, ResumeRequest,
    RevokeTokenRequest,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::WebState;
use super::error::Outcome;
use crate::access::{Caller, Role};
use crate::json;
use crate::rpc::{Service, local_request};

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Action {
    Pause { job: String },
    Cancel { job: String },
    Remove { job: String },
    Resume { job: String, steps: Option<u32>, max_cost: Option<f64> },
    Rerun { job: String, set: Vec<String> },
    Drain { agent: String, undo: bool },
    EndRental { rental: String },
    AddMachine { name: String },
    Revoke { token: String },
}

pub(super) async fn perform(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
    Json(action): Json<Action>,
) -> Outcome<Json<Value>> {
    let service = Service(state.cluster.clone());
    Ok(Json(match action {
        Action::Pause { job } => json::job(
            service.pause(local_request(caller, "Jobs/Pause", JobRequest { job })?).await?.get_ref(),
        ),
        Action::Cancel { job } => json::job(
            service.cancel(local_request(caller, "Jobs/Cancel", JobRequest { job })?).await?.get_ref(),
        ),
        Action::Remove { job } => {
            let removed = service.remove(local_request(caller, "Jobs/Remove", JobRequest { job })?).await?;
            json!({"freed_bytes": removed.get_ref().freed_bytes})
        }
        Action::Resume { job, steps, max_cost } => json::job(
            service
                .resume(local_request(caller, "Jobs/Resume", ResumeRequest { job, steps, max_cost })?)
                .await?
                .get_ref(),
        ),
        Action::Rerun { job, set } => {
            let answer = service
                .rerun(local_request(caller, "Jobs/Rerun", RerunRequest { job, set, rent: None })?)
                .await?
                .into_inner();
            json!({"jobs": Vec::from_iter(answer.jobs.into_iter().map(|job| job.id)), "warnings": answer.warnings})
        }
        Action::Drain { agent, undo } => json::agent(
            service
                .drain(local_request(caller, "Fleet/Drain", DrainRequest { agent, undo })?)
                .await?
                .get_ref(),
        ),
        Action::EndRental { rental } => json::rental(
            service
                .end_rental(local_request(
                    caller,
                    "Rentals/EndRental",
                    EndRentalRequest { rental, now: false },
                )?)
                .await?
                .get_ref(),
        ),
        Action::AddMachine { name } => {
            let request = local_request(
                caller,
                "Tokens/CreateToken",
                CreateTokenRequest { name, role: Role::Agent.name().into() },
            )?;
            let token = state.tokens.create_token(request).await?.into_inner().token;
            json!({"token": token, "addresses": *state.cluster.addresses.borrow()})
        }
        Action::Revoke { token } => json::token(
            state
                .tokens
                .revoke_token(local_request(caller, "Tokens/RevokeToken", RevokeTokenRequest { token })?)
                .await?
                .get_ref(),
        ),
    }))
}
