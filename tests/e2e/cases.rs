//! The histories in `tests/cases`, each on a live, a late and a cold target.

use rowbus_lab::{Case, Contents, Depth, Flavor, Trio, each_flavor, passes, setting};

/// The cases are dealt to this many tests, which run side by side.
const SHARES: usize = 4;

#[test]
fn first_share() {
    run_share(0);
}

#[test]
fn second_share() {
    run_share(1);
}

#[test]
fn third_share() {
    run_share(2);
}

#[test]
fn fourth_share() {
    run_share(3);
}

fn run_share(share: usize) {
    let wanted: String = setting("ROWBUS_CASE").unwrap_or_default();
    let mut cases = Case::all();
    cases.retain(|case| case.name.contains(&wanted));
    assert!(!cases.is_empty(), "no case is named like {wanted:?}");
    each_flavor(|flavor| {
        let ours = cases.iter().skip(share).step_by(SHARES).filter(|case| case.runs_on(flavor));
        let failed: Vec<_> = ours.filter(|case| !passes(|| play(case, flavor))).map(|case| &case.name).collect();
        assert!(failed.is_empty(), "these cases fail on {flavor}: {failed:?}");
    });
}

fn play(case: &Case, flavor: Flavor) {
    println!("case {}", case.name);
    let database = case.database.as_str();
    // By name, so that a case meets the same levels and accounts when it runs alone.
    let turn = case.name.bytes().map(usize::from).sum::<usize>() + flavor as usize;
    let mut trio = Trio::new(flavor, &format!("{database}.*"), turn);
    trio.source.run(&format!("CREATE DATABASE {database}"));
    case.sections("before").into_iter().for_each(|sql| trio.source.script(database, sql));
    trio.begin();
    let alterations = case.sections("target");
    for sql in &alterations {
        trio.target("live").script(database, sql);
        trio.target("late").script(database, sql);
    }
    case.sections("live").into_iter().for_each(|sql| trio.source.script(database, sql));

    let (names, depth) = match alterations.is_empty() {
        true => (&Trio::NAMES[..], Depth::Whole),
        false => (&Trio::NAMES[..2], Depth::Rows),
    };
    let expected = Contents::read(&trio.source, &[database], depth);
    for name in names {
        if let Err(reason) = trio.catch_up(name) {
            assert!(halted_as_allowed(case, &trio, name), "{}: the {name} target: {reason}", case.name);
            continue;
        }
        // The source's side leaves out the unfollowed database, so any table of it is a difference.
        let found = Contents::read(trio.target(name), &[database, &format!("{database}_other")], depth);
        expected.assert_same(&found, &format!("{}: the {name} target", case.name));
    }
}

fn halted_as_allowed(case: &Case, trio: &Trio, name: &str) -> bool {
    case.header("may-halt-naming").is_some_and(|word| {
        let statuses = ["relay", "snapshot", name].map(|part| trio.bus.status(part));
        statuses.iter().any(|status| status.state() == "halted" && status.error().contains(word))
    })
}
