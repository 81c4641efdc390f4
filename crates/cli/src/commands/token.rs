//! `coord token`.

use coord_coordinator::json;
use coord_proto::printable;
use coord_proto::v1::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, TokenInfo};

use crate::arguments::TokenCommand;
use crate::failure::Outcome;
use crate::terminal::{print, print_json, print_status, print_table, timestamp};

pub async fn token(command: TokenCommand) -> Outcome {
    match command {
        TokenCommand::Create { name, role, access } => {
            print(
                access
                    .connect()
                    .await?
                    .tokens()
                    .create_token(CreateTokenRequest { name, role })
                    .await?
                    .into_inner()
                    .token,
            );
            print_status("keep it now: the coordinator has only its hash");
        }
        TokenCommand::List(listing) => {
            let tokens = listing
                .access
                .connect()
                .await?
                .tokens()
                .list_tokens(ListTokensRequest {})
                .await?
                .into_inner()
                .tokens;
            if listing.json {
                print_json(&tokens.iter().map(json::token).collect());
                return Ok(());
            }
            let row = |TokenInfo { id, name, role, created_at }| [id, name, role, timestamp(created_at)];
            print_table(["ID", "NAME", "ROLE", "CREATED"], tokens.into_iter().map(row));
        }
        TokenCommand::Revoke { token, access } => {
            let revoked = access
                .connect()
                .await?
                .tokens()
                .revoke_token(RevokeTokenRequest { token })
                .await?
                .into_inner();
            print_status(printable(&format!(
                "revoked {}, a token of the {} {}",
                revoked.id, revoked.role, revoked.name
            )));
        }
    }
    Ok(())
}
