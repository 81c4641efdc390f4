//! Deletes the rented machine that an agent runs on, when no coordinator answers for its bill. Exiting would not do, since
//! a provider restarts a container or goes on billing for its disk.

use std::time::Duration;

use coord_rent::OwnMachine;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RETRY_DELAY: Duration = Duration::from_secs(30);

/// Returns when the coordinator has been silent for `limit`, or for as long as it last said that the machine is paid for.
pub async fn wait_until_unattended(mut paid_seconds: watch::Receiver<f64>, limit: Duration) {
    let mut patience = limit;
    while let Ok(Ok(())) = timeout(patience, paid_seconds.changed()).await {
        patience = Duration::try_from_secs_f64(paid_seconds.borrow_and_update().max(0.0))
            .map_or(limit, |paid| paid.min(limit));
    }
}

pub async fn delete(machine: &OwnMachine) {
    while let Err(error) = machine.delete().await {
        tracing::error!("this machine is not deleted, and is still billed: {error}; trying again");
        sleep(RETRY_DELAY).await;
    }
    tracing::info!("this machine is deleted");
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_machine_waits_for_its_coordinator_no_longer_than_it_is_paid_for() {
        for (paid, expected) in
            [(5000.0, 100 + 600), (40.0, 100 + 40), (-3.0, 100), (f64::INFINITY, 100 + 600)]
        {
            let ((sender, receiver), began) = (watch::channel(0.0), Instant::now());
            let renew = async {
                sleep(Duration::from_secs(100)).await;
                sender.send_replace(paid);
            };
            tokio::join!(renew, wait_until_unattended(receiver, Duration::from_secs(600)));
            assert_eq!(began.elapsed().as_secs(), expected);
        }
    }
}
