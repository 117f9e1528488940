//! A fingerprint is of what a request means, and is the same in every release.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::*;

type Edit<T> = fn(&mut T);

fn edited<T>(mut value: T, edit: impl FnOnce(&mut T)) -> T {
    edit(&mut value);
    value
}

fn asking(demand: Demand) -> ResourceRequest {
    ResourceRequest { need: Need::Node(demand), ..ResourceRequest::default() }
}

fn selecting(selector: &str) -> ResourceRequest {
    asking(Demand { selector: Some(selector.parse().unwrap()), ..Demand::one_core() })
}

fn one_card_of(models: &[&str]) -> Demand {
    let amount = GpuAmount::Cards { count: 1, min_memory: Bytes(0) };
    let models = models.iter().map(|&model| model.into()).collect();
    Demand { gpu: Some(GpuRequest { amount, models, no_instances: false }), ..Demand::one_core() }
}

fn gpu(demand: &mut Demand) -> &mut GpuRequest {
    demand.gpu.as_mut().unwrap()
}

fn of_parts(set: Parts) -> ResourceRequest {
    ResourceRequest { need: Need::Parts(Box::new(set)), ..ResourceRequest::default() }
}

fn two_parts() -> Parts {
    let parts = vec![Part { processes: 4, ..one_card_of(&[]).into() }, one_card_of(&["t4"]).into()];
    Parts { parts, within: None }
}

fn one<V>(name: &str, value: V) -> NameMap<V> {
    [(name.into(), value)].into_iter().collect()
}

fn rule(name: &str) -> ProfilerRuleConfiguration {
    ProfilerRuleConfiguration { rule_configuration_name: name.into(), ..Default::default() }
}

fn with_rules<const N: usize>(rules: [ProfilerRuleConfiguration; N]) -> ResourceRequest {
    ResourceRequest { rules: rules.map(Arc::new).into(), ..asking(Demand::one_core()) }
}

fn holder() -> Holder {
    Holder { node: "n".into(), boot_id: "b".into(), pid_namespace: 1, mark: 2, container_runtime: None }
}

#[track_caller]
fn assert_alike(spellings: &[ResourceRequest]) {
    for other in &spellings[1..] {
        assert_eq!(other.fingerprint(), spellings[0].fingerprint(), "{other:?}");
    }
}

#[test]
fn the_spelling_of_a_selector_does_not_count() {
    assert_alike(&["a, b, c", "c, a, b", "(a, b), c", "a, (c, (b))", "a, b, a, c, c"].map(selecting));
    assert_alike(&["a or b or c", "c or (b or a)", "a or b or c or b"].map(selecting));
    assert_alike(&["a in (x, y)", "a=x or a=y", "a in (y, x, y)", "a=y or a in (x, y)"].map(selecting));
    assert_alike(&["a", "not not a", "a, a", "not (not a or not a)"].map(selecting));
    assert_alike(
        &["a notin (x, y), b", "b, not (a=y or a=x)", "not not (b, not a in (x, y))"].map(selecting),
    );
}

#[test]
fn nor_does_that_of_models_rules_a_single_process_or_a_single_cpu() {
    let models: [&[_]; 3] = [&["a100", "t4"], &["T4", "A100"], &["t4", "a100", "T4"]];
    assert_alike(&models.map(|models| asking(one_card_of(models))));
    assert_alike(&[with_rules([rule("a"), rule("b")]), with_rules([rule("b"), rule("a")])]);
    let plain = asking(Demand::one_core());
    for layout in [Layout::Pack, Layout::Spread, Layout::PerNode(1)] {
        let parts = vec![Part { layout, ..Demand::one_core().into() }];
        assert_alike(&[plain.clone(), of_parts(Parts { parts, within: None })]);
    }
    assert_alike(&[ResourceRequest { omits_cpu: 1, ..plain.clone() }, plain]);
}

/// A plain request, a set and a profiled request, and each of them with one field changed.
fn variants() -> Vec<ResourceRequest> {
    let demands: &[Edit<Demand>] = &[
        |it| it.more_cpu = 1,
        |it| it.gpu = None,
        |it| gpu(it).amount = GpuAmount::Cards { count: 2, min_memory: Bytes(0) },
        |it| gpu(it).amount = GpuAmount::Cards { count: 1, min_memory: Bytes(1) },
        |it| gpu(it).amount = GpuAmount::Fraction(GpuMillis(1)),
        |it| gpu(it).amount = GpuAmount::Shares(1),
        |it| gpu(it).amount = GpuAmount::Memory(Bytes(1)),
        |it| gpu(it).models = ["x".into()].into(),
        |it| gpu(it).no_instances = true,
        |it| it.resources = one("x", Count(1)),
        |it| it.resources = one("x", Count(2)),
        |it| it.image = Some("x".into()),
        |it| it.evaluator = Some(Box::new("x".into())),
        |it| it.min_performance = Performance(1),
        |it| it.exclusive = true,
        |it| it.preferred_nodes = ["x".into(), "y".into()].into(),
        |it| it.preferred_nodes = ["y".into(), "x".into()].into(),
    ];
    let requests: &[Edit<ResourceRequest>] = &[
        |_| {},
        |it| it.need = Need::NoNode,
        |it| it.pools = one("x", Count(1)),
        |it| it.omits_cpu = 1,
        |it| it.claim_pid = Some(1),
        |it| it.terms_mut().tenant = "x".into(),
        |it| it.terms_mut().user = "x".into(),
        |it| it.terms_mut().ttl = Some(Duration::from_secs(1)),
        |it| it.terms_mut().walltime = Some(Duration::from_secs(1)),
        |it| it.terms_mut().tags = one("x", "y".into()),
        |it| it.terms_mut().priority = -1,
        |it| it.terms_mut().holder = Some(Box::new(holder())),
        |it| it.terms_mut().holder = Some(Box::new(Holder { mark: 4, ..holder() })),
        |it| {
            let container_runtime = Some(ContainerRuntime::Docker);
            it.terms_mut().holder = Some(Box::new(Holder { container_runtime, ..holder() }))
        },
        |it| it.terms_mut().preemptible = true,
        |it| it.terms_mut().supervised = true,
        |it| it.terms_mut().booking = "x".into(),
    ];
    let sets: &[Edit<Parts>] = &[
        |_| {},
        |it| it.within = Some("x".into()),
        |it| it.parts.reverse(),
        |it| it.parts.truncate(1),
        |it| it.parts[0].processes = 5,
        |it| it.parts[0].layout = Layout::Spread,
        |it| it.parts[0].layout = Layout::PerNode(2),
        |it| it.parts[0].within = Some("x".into()),
        |it| it.parts[1].within = Some("x".into()),
        |it| it.parts[0].demand.exclusive = true,
        |it| it.parts[1].demand.exclusive = true,
    ];
    let rules: &[Edit<ProfilerRuleConfiguration>] = &[
        |_| {},
        |it| it.rule_configuration_name = "x".into(),
        |it| it.rule_evaluator_image = "x".into(),
        |it| it.rule_parameters = one("x", "y".into()),
        |it| it.instance_type = "x".into(),
        |it| it.volume_size_in_gb = 1,
        |it| it.local_path = "x".into(),
        |it| it.s3_output_path = "x".into(),
    ];
    let mut all = Vec::new();
    all.extend(demands.iter().map(|edit| asking(edited(one_card_of(&[]), edit))));
    all.extend(requests.iter().map(|edit| edited(asking(one_card_of(&[])), edit)));
    all.extend(sets.iter().map(|edit| of_parts(edited(two_parts(), edit))));
    all.extend([1, 2].map(|omits_cpu| ResourceRequest { omits_cpu, ..of_parts(two_parts()) }));
    all.extend(rules.iter().map(|edit| with_rules([edited(rule("r"), edit)])));
    all.extend(
        ["a", "not a", "a, b", "a or b", "a=x", "a=y", "b=x", "a=x, a=y", "a=x or a=y"].map(selecting),
    );
    all
}

#[test]
fn each_field_counts() {
    let amounts = Amount::ALL.map(|amount| asking(edited(one_card_of(&[]), |it| it.amounts[amount] += 1)));
    let mut seen = HashMap::new();
    for request in variants().iter().chain(&amounts) {
        assert_eq!(seen.insert(request.fingerprint(), request), None, "it is taken for {request:?}");
    }
}

/// If this fails, a retry across an upgrade would be refused as another request. Do not change the numbers.
#[test]
fn stored_fingerprints_stay_valid() {
    let terms = Terms {
        tenant: "lab".into(),
        user: "ada".into(),
        ttl: Some(Duration::from_millis(1500)),
        walltime: Some(Duration::from_secs(60)),
        tags: one("job", "x".into()),
        priority: -1,
        holder: Some(Box::new(Holder { container_runtime: Some(ContainerRuntime::Podman), ..holder() })),
        preemptible: true,
        supervised: true,
        ..Terms::default()
    };
    let demand = Demand {
        amounts: Amounts::leading(&[500, 1 << 30, 2 << 30, 100]),
        more_cpu: 500,
        resources: one("fpga", Count(2)),
        image: Some("cuda".into()),
        selector: Some("zone in (b, a), not spot or ssd".parse().unwrap()),
        min_performance: Performance(1500),
        exclusive: true,
        preferred_nodes: ["n".into()].into(),
        ..one_card_of(&["T4"])
    };
    let set = edited(two_parts(), |it| {
        (it.within, it.parts[0].within) = (Some("zone".into()), Some("rack".into()));
        it.parts[0].layout = Layout::PerNode(2);
    });
    let requests = [
        asking(Demand::one_core()),
        ResourceRequest { omits_cpu: 1, ..asking(demand) },
        ResourceRequest { pools: one("licence", Count(1)), terms: Arc::new(terms), ..Default::default() },
        of_parts(set),
        ResourceRequest { claim_pid: Some(7), ..with_rules([rule("r")]) },
    ];
    let pinned =
        ["ac5e3d3c97e2220b", "6a42e940ae87863f", "f8b94db0ac88a3ad", "3325c06e2b9367db", "d999a5c339434cdf"];
    assert_eq!(requests.map(|request| format!("{:016x}", request.fingerprint())), pinned);
}
