//! One member's part in the all-reduces of one epoch.

use std::collections::BTreeMap;
use std::sync::Arc;

use coord_step::{MemberId, Stamp};
use futures::future::{OptionFuture, try_join_all};

use crate::connector::Link;
use crate::links::{CHUNK_VALUES, Links, RingPosition, Upstream};
use crate::vendor::{Group, Ranks};
use crate::{CollectiveError, Device, Library, Mesh, Route};

/// One member's links for one epoch. It is unusable after an error, or after an all-reduce is dropped
/// half-way.
pub struct Collective {
    pub(crate) links: Links,
    group: Option<Group>,
    /// Under compression, each bucket's rounding errors.
    residuals: BTreeMap<usize, Vec<f32>>,
}

impl Collective {
    /// Connects to the neighbours in `route`, and also returns those that are reached through the relay.
    /// `library` is `None` if it has failed for this group before; the group then reduces over its streams.
    pub async fn form(
        mesh: &Mesh,
        route: &Route,
        is_compressed: bool,
        library: Option<Arc<Library>>,
    ) -> Result<(Self, Vec<MemberId>), CollectiveError> {
        let (stamp, me) = (Stamp::from(route.stamp.unwrap_or_default()), mesh.me);
        let link_to =
            async |to: u32| mesh.link(stamp, me, MemberId(to)).await.map(|link| (MemberId(to), link));
        let link_from =
            async |from: u32| mesh.link(stamp, MemberId(from), me).await.map(|link| (MemberId(from), link));
        let index_in = |members: &[u32]| members.iter().position(|&member| member == me.0);
        let position = index_in(&route.ring).map(|rank| RingPosition { rank, size: route.ring.len() });
        let neighbours = position.map(|RingPosition { rank, size }| {
            [1, size - 1].map(|offset| route.ring[(rank + offset) % size])
        });
        let rank = index_in(&route.group);
        let (head, other_ranks) =
            if rank == Some(0) { (None, &route.group[1..]) } else { (route.group.first().copied(), &[][..]) };

        let above = route.parent.or(head).or(neighbours.map(|[next, _]| next));
        let below =
            route.children.iter().chain(other_ranks).copied().chain(neighbours.map(|[_, previous]| previous));
        let above = async { OptionFuture::from(above.map(&link_to)).await.transpose() };
        let (above, below) = tokio::try_join!(above, try_join_all(below.map(&link_from)))?;
        let relayed =
            above.iter().chain(&below).filter(|(_, link)| link.is_relayed).map(|(peer, _)| *peer).collect();
        let stream = |(_, Link { stream, .. })| stream;
        let (mut above, mut children): (_, Vec<_>) =
            (above.map(stream), below.into_iter().map(stream).collect());
        let from_previous = position.and_then(|_| children.pop());

        let mut group = None;
        if let Some(rank) = rank {
            let streams = if rank == 0 {
                children.split_off(route.children.len())
            } else {
                Vec::from_iter(above.take())
            };
            let is_whole_job = above.is_none() && children.is_empty();
            match Group::form(library, Ranks { own: rank, count: route.group.len() }, is_whole_job, streams)
                .await?
            {
                Ok(formed) => group = Some(formed),
                Err(streams) if rank == 0 => children.extend(streams),
                Err(mut streams) => above = streams.pop(),
            }
        }
        let upstream = match (above, position.zip(from_previous)) {
            (Some(to_next), Some((position, from_previous))) => {
                Upstream::Ring { position, to_next, from_previous }
            }
            (Some(parent), None) => Upstream::Parent(parent),
            (None, _) => Upstream::None,
        };
        let links = Links {
            children,
            upstream,
            chunk_values: CHUNK_VALUES,
            residual: is_compressed.then(Vec::new),
            loss: 0.0,
        };
        Ok((Self { links, group, residuals: BTreeMap::new() }, relayed))
    }

    /// Set this to the member's loss, and the next all-reduce leaves the sum of all members' losses in it. So whoever holds
    /// a step's gradient knows its loss too, even if another member is lost before it has reported its own.
    pub fn loss(&mut self) -> &mut f64 {
        &mut self.links.loss
    }

    /// Sets `total` to the sum of all members' sums. `own`'s sum is left unchanged.
    pub async fn all_reduce(
        &mut self,
        round: u64,
        own: &dyn Device,
        total: &mut [f32],
    ) -> Result<(), CollectiveError> {
        match &mut self.group {
            Some(group) => {
                group.gather_loss(&mut self.links.loss).await?;
                group.all_reduce(round, own, &mut self.links, total).await?;
                self.links.loss = group.share(|| self.links.loss).await?;
                Ok(())
            }
            None => {
                own.copy_sum(total);
                self.links.all_reduce(round, total).await
            }
        }
    }

    /// Whether all the members are in one NCCL or RCCL group, which the next two methods require.
    pub fn is_one_group(&self) -> bool {
        self.group.as_ref().is_some_and(|group| group.is_whole_job)
    }

    /// Sets the device's total to the sum of all members' sums, without a copy to the host.
    pub async fn all_reduce_on_device(&mut self, own: &dyn Device) -> Result<(), CollectiveError> {
        own.total().ok_or(CollectiveError::Protocol("the device has no room for the total"))?;
        let (mut loss, group) = (self.links.loss, self.only_group()?);
        group.gather_loss(&mut loss).await?;
        group.all_reduce_on_device(own).await?;
        self.links.loss = group.share(|| loss).await?;
        Ok(())
    }

    /// Calls `compute` on the group's first rank, and returns its result on every rank.
    pub async fn share(&mut self, compute: impl FnOnce() -> f64) -> Result<f64, CollectiveError> {
        self.only_group()?.share(compute).await
    }

    fn only_group(&mut self) -> Result<&mut Group, CollectiveError> {
        self.group
            .as_mut()
            .filter(|group| group.is_whole_job)
            .ok_or(CollectiveError::Protocol("the route is not a single NCCL or RCCL group"))
    }

    /// [`Self::all_reduce`] in place, for a route without groups.
    pub async fn all_reduce_on_host(
        &mut self,
        round: u64,
        values: &mut [f32],
    ) -> Result<(), CollectiveError> {
        match self.group {
            Some(_) => Err(CollectiveError::Protocol("a route with a group needs device buffers")),
            None => self.links.all_reduce(round, values).await,
        }
    }

    /// [`Self::all_reduce_on_host`] for one part of a buffer. All members must give the parts in the same order.
    /// [`Self::loss`] then has the sum of the losses that they gave with the last.
    pub async fn all_reduce_bucket(
        &mut self,
        round: u64,
        bucket: usize,
        values: &mut [f32],
        loss: f64,
    ) -> Result<(), CollectiveError> {
        self.links.loss = loss;
        self.swap_residual(bucket);
        self.all_reduce_on_host(round, values).await?;
        self.swap_residual(bucket);
        Ok(())
    }

    fn swap_residual(&mut self, bucket: usize) {
        if let Some(residual) = &mut self.links.residual {
            std::mem::swap(residual, self.residuals.entry(bucket).or_default());
        }
    }
}
