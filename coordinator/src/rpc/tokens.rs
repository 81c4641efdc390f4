//! The `Tokens` service.

use coord_proto::printable;
use coord_proto::v1::tokens_server::Tokens;
use coord_proto::v1::{
    CreateSignInLinkRequest, CreateTokenRequest, CreatedToken, ListTokensRequest, ListTokensResponse,
    RevokeTokenRequest, SignInLink, TokenInfo,
};
use tonic::{Request, Response, Status};

use super::RpcResult;
use crate::access::{Caller, Role};
use crate::status::internal;
use crate::tokens::TokenFiles;

#[tonic::async_trait]
impl Tokens for TokenFiles {
    async fn create_token(&self, request: Request<CreateTokenRequest>) -> RpcResult<CreatedToken> {
        let CreateTokenRequest { name, role } = request.into_inner();
        let role = Role::from_name(&role)
            .ok_or_else(|| Status::invalid_argument("a role is admin, user or agent"))?;
        if !(1..=100).contains(&name.len()) || printable(name.trim()) != name {
            return Err(Status::invalid_argument(
                "a token's name is 1 to 100 bytes, without control characters or spaces around it",
            ));
        }
        let _guard = self.cluster.secrets.creating.lock().await;
        if self.cluster.secrets.list().iter().any(|token| token.name == name) {
            return Err(Status::invalid_argument(format!(
                "a token named {name} exists already; choose another name, or first run `coord token revoke {name}`"
            )));
        }
        let (secret, info) =
            self.cluster.secrets.create(&self.cluster.store, role, &name).await.map_err(internal)?;
        tracing::info!("made a token for the {} {name}", role.name());
        Ok(Response::new(CreatedToken { info, token: self.token(secret).reveal() }))
    }

    async fn create_sign_in_link(&self, request: Request<CreateSignInLinkRequest>) -> RpcResult<SignInLink> {
        let code = self.cluster.sign_in_codes.create(Caller::of(&request)?);
        Ok(Response::new(SignInLink { url: format!("{}/login/{code}", self.dashboard) }))
    }

    async fn list_tokens(&self, _: Request<ListTokensRequest>) -> RpcResult<ListTokensResponse> {
        Ok(Response::new(ListTokensResponse { tokens: self.cluster.secrets.list() }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> RpcResult<TokenInfo> {
        let info = self.cluster.secrets.revoke(&self.cluster.store, &request.get_ref().token).await?;
        tracing::info!("revoked the token {} of the {} {}", info.id, info.role, info.name);
        Ok(Response::new(info))
    }
}
