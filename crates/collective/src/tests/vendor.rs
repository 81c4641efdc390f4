use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::Arc;

use coord_step::MemberId;
use coord_test_servers::{StandInNccl, compile_with_nccl, nvidia_file};
use futures::future::{join_all, select_all};

use super::rank;
use crate::{Collective, CollectiveError, Device, DeviceError, Library, Mesh, TicketIssuer, plan_routes};

struct HostMemory {
    sum: Vec<f32>,
    staging: Vec<Cell<f32>>,
    total: Option<Vec<Cell<f32>>>,
}

// SAFETY: the vectors are never resized, and the stand-in touches them only while it is polled.
unsafe impl Device for HostMemory {
    fn sum(&self) -> *const f32 {
        self.sum.as_ptr()
    }

    fn sum_values(&self) -> usize {
        self.sum.len()
    }

    fn staging(&self) -> *mut f32 {
        self.staging.as_ptr().cast_mut().cast()
    }

    fn staging_values(&self) -> usize {
        self.staging.len()
    }

    fn total(&self) -> Option<*mut f32> {
        self.total.as_ref().map(|total| total.as_ptr().cast_mut().cast())
    }

    fn is_idle(&self) -> Result<bool, DeviceError> {
        Ok(true)
    }

    fn copy_sum(&self, to: &mut [f32]) {
        to.copy_from_slice(&self.sum);
    }

    fn copy_staging(&self, to: &mut [f32]) {
        to.iter_mut().zip(&self.staging).for_each(|(to, staged)| *to = staged.get());
    }

    fn fill_staging(&self, from: &[f32]) {
        self.staging.iter().zip(from).for_each(|(staged, from)| staged.set(*from));
    }
}

/// Forms collectives on one host. Each member gives the library that it advertises and the one that it has
/// loaded.
async fn form(members: &[(Option<&str>, Option<&Arc<Library>>)]) -> Vec<Collective> {
    let (issuer, ids) = (TicketIssuer::new().unwrap(), Vec::from_iter(0..members.len() as u32));
    let mut meshes = join_all(ids.iter().map(async |&id| {
        Mesh::listen(MemberId(id), &issuer.issue(MemberId(id)).unwrap(), true, None).await.unwrap()
    }))
    .await;
    for (id, port) in (0..).zip(Vec::from_iter(meshes.iter().map(Mesh::port))) {
        meshes
            .iter_mut()
            .for_each(|mesh| mesh.introduce(MemberId(id), vec![(Ipv4Addr::LOCALHOST, port).into()]));
    }
    let ranks: Vec<_> =
        members.iter().map(|(kind, _)| rank("rig", "", kind.map(|kind| (kind, 1)), 1000.0)).collect();
    let topology = plan_routes(&ranks, 1e6, |_, _| false);
    let one = async |at: usize| {
        Collective::form(&meshes[at], &topology.route(at, &ids), false, members[at].1.cloned())
            .await
            .unwrap()
            .0
    };
    join_all((0..members.len()).map(one)).await
}

/// Member n's values are multiples of 10 to the n, and take three pieces.
async fn reduce((member, collective): (usize, &mut Collective)) -> Result<Vec<f32>, CollectiveError> {
    let sum = Vec::from_iter((1..=7).map(|value| (value * 10_usize.pow(member as u32)) as f32));
    let mut total = vec![f32::NAN; sum.len()];
    *collective.loss() = sum[0].into();
    collective
        .all_reduce(1, &HostMemory { sum, staging: vec![Cell::new(0.0); 3], total: None }, &mut total)
        .await
        .map(|()| total)
}

async fn assert_sums(mut all: Vec<Collective>) {
    let ones: f32 = "1".repeat(all.len()).parse().unwrap();
    for total in join_all(all.iter_mut().enumerate().map(reduce)).await {
        assert_eq!(total.unwrap(), Vec::from_iter((1..=7).map(|value| value as f32 * ones)));
    }
    assert!(all.iter_mut().all(|collective| *collective.loss() == f64::from(ones)));
}

fn stand_in() -> (StandInNccl, Arc<Library>) {
    let stand_in = StandInNccl::build(22_809);
    let library = Library::open(stand_in.library().as_os_str()).unwrap().into();
    (stand_in, library)
}

#[test]
fn the_real_library_loads_and_its_header_has_our_layout() {
    let library = Library::open(nvidia_file("nccl/lib/libnccl.so.2").as_os_str()).unwrap();
    let signatures = "
        template <typename Function> void is(Function *) {}
        void check() {
            is<ncclResult_t(int *)>(ncclGetVersion);
            is<ncclResult_t(ncclUniqueId *)>(ncclGetUniqueId);
            is<ncclResult_t(ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *)>(ncclCommInitRankConfig);
            is<ncclResult_t(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t)>(ncclAllReduce);
            is<ncclResult_t(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)>(ncclBroadcast);
            is<ncclResult_t(ncclComm_t, ncclResult_t *)>(ncclCommGetAsyncError);
            is<ncclResult_t(ncclComm_t)>(ncclCommAbort);
            is<const char *(ncclResult_t)>(ncclGetErrorString);
        }";
    let layout = crate::vendor::layout_as_c_assertions();
    let source = format!(
        "#include <nccl.h>\nstatic_assert(NCCL_VERSION_CODE == {});\n{layout}{signatures}",
        library.version
    );
    compile_with_nccl(
        &tempfile::tempdir().unwrap(),
        "check.cpp",
        &source,
        &["-std=c++17".into(), "-fsyntax-only".into()],
    );
}

#[test]
fn a_library_that_is_missing_or_too_old_is_refused() {
    assert!(Library::open("libnone.so".as_ref()).is_err());
    assert!(
        Library::open(StandInNccl::build(21_700).library().as_os_str())
            .err()
            .unwrap()
            .to_string()
            .contains("before 2.18")
    );
}

#[tokio::test]
async fn one_group_needs_no_stream_and_two_vendors_meet_over_streams() {
    let ((nvidia, nccl), (amd, rccl)) = (stand_in(), stand_in());
    let (green, red) = ((Some("nccl"), Some(&nccl)), (Some("rccl"), Some(&rccl)));
    assert_sums(form(&[green; 3]).await).await;
    assert_eq!(["init", "reduce", "broadcast", "abort"].map(|call| nvidia.count(call)), [3, 9, 0, 3]);
    assert_sums(form(&[red, green, (None, None), red, green]).await).await;
    assert_eq!(["init", "reduce", "broadcast", "abort"].map(|call| amd.count(call)), [2, 6, 6, 2]);
}

#[tokio::test]
async fn in_one_group_each_rank_may_keep_the_total_on_its_device_and_all_get_the_heads_norm() {
    let (_stand_in, library) = stand_in();
    let card = (Some("nccl"), Some(&library));
    assert!(!form(&[card, card, (None, None)]).await.iter().any(Collective::is_one_group));

    let Ok([mut first, mut second]) = <[_; 2]>::try_from(form(&[card; 2]).await) else { panic!() };
    let own = HostMemory {
        sum: vec![100.0; 7],
        staging: vec![Cell::new(0.0); 3],
        total: Some(vec![Cell::new(0.0); 7]),
    };
    let (on_host, ()) = tokio::try_join!(reduce((0, &mut first)), second.all_reduce_on_device(&own)).unwrap();
    assert_eq!(on_host, [101.0, 102.0, 103.0, 104.0, 105.0, 106.0, 107.0]);
    assert_eq!(Vec::from_iter(own.total.unwrap().iter().map(Cell::get)), on_host);
    assert_eq!(tokio::try_join!(first.share(|| 1.5), second.share(|| 2.5)).unwrap(), (1.5, 1.5));
}

#[tokio::test]
async fn a_group_goes_over_its_streams_if_any_rank_is_without_its_library() {
    let (stand_in, library) = stand_in();
    let (with, without) = ((Some("nccl"), Some(&library)), (Some("nccl"), None));
    assert_sums(form(&[with, without, (None, None), with]).await).await;
    assert_sums(form(&[without, with]).await).await;
    assert_eq!(stand_in.count("init"), 0);
}

#[tokio::test]
async fn an_error_is_polled_for_and_a_call_that_is_left_waiting_is_aborted() {
    let (stand_in, library) = stand_in();
    let mut pair = form(&[(Some("nccl"), Some(&library)); 2]).await;
    stand_in.set("fail-reduce", true);
    let (outcome, ..) = select_all(pair.iter_mut().enumerate().map(|member| Box::pin(reduce(member)))).await;
    assert!(
        matches!(outcome, Err(CollectiveError::Library(cause)) if cause.to_string().contains("remote process"))
    );
    drop(pair);
    assert_eq!(["abort", "abort in mid-call"].map(|call| stand_in.count(call)), [1, 1]);
}

#[tokio::test]
async fn a_library_that_is_stuck_is_given_up_on() {
    let (stand_in, library) = stand_in();
    let mut pair = form(&[(Some("nccl"), Some(&library)); 2]).await;
    stand_in.set("hang", true);
    tokio::time::pause();
    for outcome in join_all(pair.iter_mut().enumerate().map(reduce)).await {
        assert!(
            matches!(outcome, Err(CollectiveError::Library(cause)) if cause.to_string().contains("stuck"))
        );
    }
}
