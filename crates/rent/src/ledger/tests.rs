use super::*;
use crate::{AgentView, CallError, JobView, Machine};

const NAME: &str = "vast-1";

/// One job with a `max_cost` of 10, whose machine costs 3.6 an hour: a tenth of a cent a second.
struct Case {
    ledger: Ledger,
    world: World,
}

fn rental(name: &str, bid: Option<f64>) -> Rental {
    let offer = MachineOffer {
        host: name.into(),
        gpus: 1,
        half_flops: Some(1e14),
        price_per_hour: 3.6,
        bid,
        ..Default::default()
    };
    Rental {
        name: name.into(),
        job: "job".into(),
        token_hash: name.into(),
        save_seconds: 60.0,
        offer,
        ..Default::default()
    }
}

fn machine(id: &str, label: &str) -> Machine {
    Machine { id: id.into(), label: label.into(), stopped_as: None, price_per_hour: None }
}

fn delete(machine: &str) -> Action {
    Action::Delete { provider: Provider::Vast, machine: machine.into() }
}

impl Case {
    fn new() -> Self {
        let job = JobView {
            activity: Activity::Working,
            may_spend: true,
            since: 0.0,
            max_cost: 10.0,
            own_cost: 0.0,
            own_price_per_hour: 0.0,
        };
        let world = World {
            providers: vec![Provider::Vast],
            max_price_per_hour: 5.0,
            start_seconds: 100.0,
            jobs: [("job".into(), job)].into(),
            ..Default::default()
        };
        Self { ledger: Ledger::new("ours", []), world }
    }

    fn rent(&mut self, name: &str, bid: Option<f64>, outcome: Result<String, CallError>) {
        self.ledger.request(rental(name, bid), &self.world).unwrap();
        assert_eq!(self.ledger.take_unsaved().unwrap().actions, [Action::Create(name.into())]);
        self.ledger.created(name, outcome, self.world.now);
    }

    fn joined(agent: AgentView) -> Self {
        let mut case = Self::new();
        case.rent(NAME, None, Ok("7".into()));
        case.world.agents.insert(NAME.into(), agent);
        case
    }

    fn working() -> Self {
        Self::joined(AgentView { failure: None, flops: vec![9e13], is_busy: true })
    }

    fn at(&mut self, now: f64) -> Vec<Action> {
        self.world.now = now;
        self.ledger.tick(&self.world)
    }

    fn list(&mut self, now: f64, machines: Vec<Machine>) {
        self.ledger.listings.clear();
        assert!(self.at(now).contains(&Action::List(Provider::Vast)));
        self.ledger.listed(Provider::Vast, Ok(machines), now);
    }

    fn job(&mut self) -> &mut JobView {
        self.world.jobs.get_mut("job").unwrap()
    }

    fn reason(&self) -> &str {
        self.ledger.get(NAME).unwrap().ending.as_ref().map_or("", |ending| &ending.reason)
    }
}

#[test]
fn no_machine_is_created_for_an_intent_that_was_not_stored() {
    let mut case = Case::new();
    case.ledger.request(rental(NAME, None), &case.world).unwrap();
    assert!(!case.at(1.0).contains(&Action::Create(NAME.into())));
    let save = case.ledger.take_unsaved().unwrap();
    case.ledger.save_failed(save);
    let retry = case.ledger.take_unsaved().unwrap();
    assert_eq!((retry.records, retry.actions), (vec![(NAME.into(), None)], vec![]));
}

#[test]
fn a_create_that_timed_out_is_found_by_its_label_or_waited_out() {
    for exists in [true, false] {
        let mut case = Case::new();
        case.rent(NAME, None, Err(CallError::Uncertain("timed out".into())));
        case.list(100.0, vec![]);
        assert_eq!(case.ledger.request(rental("vast-2", None), &case.world), Err(Refusal::Unwanted));
        case.list(200.0, Vec::from_iter(exists.then(|| machine("7", "coord-ours-vast-1"))));
        let expected = if exists { (Outlook::HasRental, 0.2) } else { (Outlook::MayRent, 0.0) };
        assert_eq!((case.ledger.outlook("job", 0.0), case.ledger.cost_of_job("job", 200.0)), expected);
    }
}

#[test]
fn only_this_clusters_strays_are_deleted_and_only_after_a_write() {
    let mut case = Case::working();
    let labels = [
        "renamed by its user",
        "coord-ours-vast-1",
        "coord-ours-vast-0",
        "coord-theirs-vast-1",
        "coord-ours",
        "",
    ];
    case.list(1.0, labels.iter().zip(7..).map(|(label, id)| machine(&id.to_string(), label)).collect());
    assert!(!case.at(2.0).iter().any(|action| matches!(action, Action::Delete { .. })));
    assert_eq!(case.ledger.take_unsaved().unwrap().actions, [delete("8"), delete("9")]);
}

#[test]
fn a_job_is_paused_in_time_to_save_and_loses_its_machine_before_max_cost_in_any_case() {
    let (mut case, pause) = (Case::working(), Action::Pause("job".into()));
    case.job().own_cost = 1.0;
    assert!(!case.at(9000.0 - 84.0).contains(&pause));
    let actions = case.at(9000.0 - 82.0);
    assert!(actions.contains(&pause) && !actions.contains(&delete("7")));
    assert!(
        actions
            .iter()
            .any(|action| matches!(action, Action::Renew { seconds, .. } if seconds.round() == 62.0))
    );
    assert!(case.at(9000.0 - 19.0).contains(&delete("7")));
}

#[test]
fn a_higher_listed_price_counts_from_then_on_and_may_break_the_limit() {
    let mut case = Case::working();
    case.list(1000.0, vec![Machine { price_per_hour: Some(7.2), ..machine("7", "") }]);
    assert_eq!(case.ledger.cost_of_job("job", 2000.0), 3.0);
    assert!(case.at(1001.0).contains(&Action::Drain(NAME.into())));
    assert!(case.reason().contains("--rent-limit") && !case.at(1002.0).contains(&delete("7")));
    case.world.agents.get_mut(NAME).unwrap().is_busy = false;
    assert!(case.at(1003.0).contains(&delete("7")));
}

#[test]
fn a_machine_that_is_broken_or_slow_is_deleted_at_once() {
    let agent = |failure: Option<&str>, flops: &[f64]| AgentView {
        failure: failure.map(Into::into),
        flops: flops.into(),
        is_busy: true,
    };
    for (agent, words) in [
        (agent(Some("no driver"), &[]), "self-test: no driver"),
        (agent(None, &[]), "only 0 of its 1"),
        (agent(None, &[2e13]), "at 20% of the expected speed"),
    ] {
        let mut case = Case::joined(agent);
        let actions = case.at(1.0);
        assert!(actions.contains(&delete("7")) && actions.contains(&Action::Revoke(NAME.into())));
        assert!(case.reason().contains(words), "{}", case.reason());
    }
}

#[test]
fn an_unused_machine_is_offered_to_its_job_once_and_then_deleted() {
    let mut case = Case::joined(AgentView { flops: vec![9e13], ..Default::default() });
    let moves =
        |actions: Vec<Action>| actions.iter().filter(|action| matches!(action, Action::Move { .. })).count();
    assert_eq!([0.0, 4.0, 5.0, 6.0, 119.0].map(|now| moves(case.at(now))), [0, 0, 1, 0, 0]);
    assert!(case.at(120.0).contains(&delete("7")));
}

#[test]
fn a_short_pause_or_disconnection_keeps_the_machine() {
    let mut case = Case::working();
    case.job().activity = Activity::Paused;
    case.at(0.0);
    case.at(2.0);
    case.job().activity = Activity::Working;
    case.world.agents.clear();
    case.at(3.0);
    case.at(122.0);
    assert_eq!(case.reason(), "");
    assert!(case.at(123.0).contains(&delete("7")));
}

#[test]
fn machines_that_never_join_are_replaced_three_times_until_the_job_is_resumed() {
    let mut case = Case::new();
    for round in 0..4 {
        let began = case.world.now;
        case.rent(&format!("vast-{round}"), None, Ok("7".into()));
        assert!(![0.0, 399.0].iter().any(|wait| case.at(began + wait).contains(&delete("7"))));
        assert!(case.at(began + 400.0).contains(&delete("7")));
        case.ledger.deleted(Provider::Vast, "7", Ok(()), case.world.now);
    }
    assert!(
        matches!(case.ledger.outlook("job", 0.0), Outlook::Stopped(why) if why.starts_with("4 rented machines"))
    );
    assert_eq!(case.ledger.outlook("job", case.world.now + 1.0), Outlook::MayRent);
}

#[test]
fn a_job_that_was_outbid_twice_gets_only_on_demand_offers() {
    let mut case = Case::new();
    let promising = |case: &Case| {
        let offers = [("vast-1", Some(3.0)), ("vast-1", None), ("other", Some(3.0))];
        let mut offers = Vec::from(offers.map(|(host, bid)| rental(host, bid).offer));
        case.ledger.retain_promising(&mut offers, "job", 0.0);
        offers.len()
    };
    for (name, left) in [("vast-1", 2), ("vast-2", 1)] {
        case.rent(name, Some(3.0), Ok("7".into()));
        case.list(1.0, vec![Machine { stopped_as: Some("stopped".into()), ..machine("7", "") }]);
        assert!(case.at(1.0).contains(&delete("7")));
        case.ledger.deleted(Provider::Vast, "7", Ok(()), 1.0);
        assert_eq!(promising(&case), left);
    }
}

#[test]
fn not_found_ends_a_rental_only_when_a_later_list_agrees() {
    let mut case = Case::working();
    case.ledger.end(NAME, "ann", true, 0.0);
    assert!(case.at(0.0).contains(&delete("7")));
    case.ledger.deleted(Provider::Vast, "7", Err(CallError::Gone(String::new())), 1.0);
    case.list(2.0, vec![machine("7", "")]);
    assert!(case.at(5.0).contains(&delete("7")));
    case.ledger.deleted(Provider::Vast, "7", Err(CallError::Gone(String::new())), 6.0);
    assert_eq!(case.ledger.outlook("job", 0.0), Outlook::HasRental);
    case.list(7.0, vec![]);
    assert!(matches!(case.ledger.outlook("job", 0.0), Outlook::Stopped(why) if why.contains("on request")));
}

#[test]
fn machines_that_bill_more_than_their_offer_and_the_limit_are_not_rented_for_ever() {
    let mut case = Case::new();
    for round in 0..4 {
        let name = format!("vast-{round}");
        case.rent(&name, None, Ok("7".into()));
        case.list(case.world.now + 1.0, vec![Machine { price_per_hour: Some(5.1), ..machine("7", "") }]);
        assert!(case.at(case.world.now).contains(&delete("7")));
        case.ledger.deleted(Provider::Vast, "7", Ok(()), case.world.now);
    }
    assert!(
        matches!(case.ledger.outlook("job", 0.0), Outlook::Stopped(why) if why.contains("more than was offered"))
    );
    let mut offers = vec![rental("another host", None).offer];
    case.ledger.retain_promising(&mut offers, "another job", 0.0);
    assert_eq!(offers, []);
}

#[test]
fn a_new_machine_whose_deletion_a_crash_has_hidden_is_closed_by_the_first_lists() {
    let mut case = Case::new();
    case.rent(NAME, None, Ok("7".into()));
    case.list(1.0, vec![machine("7", "")]);
    case.ledger = Ledger::new("ours", case.ledger.rentals().cloned());
    case.list(2.0, vec![]);
    assert!(case.at(2.0).contains(&delete("7")));
    case.ledger.deleted(Provider::Vast, "7", Err(CallError::Gone(String::new())), 3.0);
    case.list(5.0, vec![]);
    assert_eq!(case.ledger.get(NAME).unwrap().ended_at, Some(5.0));
}
