//! The `Rentals` service.

use std::time::Duration;

use coord_proto::printable;
use coord_proto::v1::rentals_server::Rentals;
use coord_proto::v1::{EndRentalRequest, ListRentalsRequest, ListRentalsResponse, Rental};
use tonic::{Request, Response, Status};

use super::{RpcResult, Service};
use crate::access::{Caller, Role};
use crate::unix_time;

const END_POLL: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl Rentals for Service {
    async fn list_rentals(&self, request: Request<ListRentalsRequest>) -> RpcResult<ListRentalsResponse> {
        Ok(Response::new(self.0.rentals.list(&Caller::of(&request)?, request.get_ref().all)))
    }

    async fn end_rental(&self, request: Request<EndRentalRequest>) -> RpcResult<Rental> {
        let (caller, EndRentalRequest { rental: name, now }) = (Caller::of(&request)?, request.into_inner());
        let rentals = &self.0.rentals;
        let unknown = || {
            Status::not_found(format!(
                "there is no rental `{}`; `coord rentals` lists them",
                printable(&name)
            ))
        };
        let owner = rentals.describe(&name).ok_or_else(unknown)?.owner;
        if caller.role != Role::Admin && owner != *caller.name {
            return Err(Status::permission_denied(format!(
                "{name} belongs to {owner}; only they or an admin may end it"
            )));
        }
        rentals.ledger().end(&name, &caller.name, now, unix_time().as_secs_f64());
        loop {
            let rental = rentals.describe(&name).ok_or_else(unknown)?;
            if rental.state == "ended" {
                return Ok(Response::new(rental));
            } else if let Some(error) = rentals.ledger().delete_error(&name) {
                return Err(Status::aborted(format!(
                    "{name} is not deleted yet: {error}. The coordinator keeps trying; it is machine {} in the provider's console",
                    rental.machine
                )));
            }
            tokio::time::sleep(END_POLL).await;
        }
    }
}
