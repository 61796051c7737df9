//! From a campaign's rows to its checks, its separate statuses and its admission.

mod gates;

use brownout_base::{Check, Status, WarningKind, counted};
use brownout_report::Run;

use crate::family::{Cache, Side};
use crate::figures::{Method, Samples};
use crate::meter::{self, WALL};
use crate::records::{Campaign, Class, Fault, Form, Row, Scope};
use crate::units::Unit;

pub(crate) const ADMISSION: &str = "admission";
/// The first part of a check's id. Each has a status of its own.
const DOMAINS: [&str; 6] =
    ["samples", "performance", "verification", "resource", "cleanup", "custody"];
const MOST_RAW_SHOWN: usize = 40;
const RAW_IN_A_LINE: usize = 10;

/// The label of the note that classifies a check that did not pass.
const CLASS: &str = "class";
const NO_GO: &str = "valid no-go";
const TOLERATED: &str = "tolerated";
const FAILURE: &str = "valid failure";
const INVALID: &str = "invalid evidence";
const HARD: &str = "hard failure";

/// Reports all that `campaign` shows. `extra` are checks that were made beside it. Returns the admission, if it has one.
pub(crate) fn judge(campaign: &Campaign, extra: Vec<Check>, run: &Run) -> Option<Check> {
    let (cases, mut checks) = (campaign.samples(), Vec::new());
    for samples in &cases {
        checks.extend(faults(campaign, samples));
        checks.push(sampled(campaign, samples));
        if campaign.is_complete(samples) {
            checks.extend(gates::of_case(samples));
        }
        checks.extend(steps(campaign, samples));
    }
    checks.extend(gates::across_sizes(campaign, &cases));
    checks.extend(custody(campaign).into_iter().chain(extra));
    let judged: Vec<(Check, bool)> =
        checks.into_iter().map(|check| (check.clone(), run.excuses(&check))).collect();
    for (check, _) in &judged {
        report(check.clone(), run);
    }
    run.count("pairs_count", cases.iter().map(|samples| samples.valid.len() as u64).sum());
    run.count(
        "invalid_pairs_count",
        cases.iter().map(|samples| samples.invalid.len() as u64).sum(),
    );
    if campaign.header.form == Form::Quick {
        let figure = cases.first().and_then(|samples| samples.figure(WALL).ok());
        if let Some((candidate, paired)) =
            figure.and_then(|figure| Some((figure.candidate, figure.paired?)))
        {
            run.count("baseline_median_ns", paired.baseline.median() as u64);
            run.count("candidate_median_ns", candidate.median() as u64);
        }
        return None;
    }
    for case in
        campaign.family.cases().iter().filter(|case| !campaign.header.cases.contains(&case.id))
    {
        for (domain, part) in DOMAINS
            .iter()
            .flat_map(|domain| [&case.id, &case.scenario.id.0].map(|part| (domain, part)))
        {
            run.leave_out(&format!("{domain}/{part}/"));
        }
    }
    DOMAINS.into_iter().for_each(|domain| run.note(domain, status_of(domain, &judged)));
    let admission = admission(campaign, &judged);
    report(admission.clone(), run);
    Some(admission)
}

/// Reports `check`. A warning of `bench` describes a measurement, and its admission says whether
/// that measurement may support a claim.
pub(crate) fn report(check: Check, run: &Run) {
    match check.status {
        Status::Warn => run.check(check.into_warning(WarningKind::Information)),
        _ => run.check(check),
    }
}

impl Campaign {
    /// Whether the case has all its pairs, and nothing ended it early.
    pub(crate) fn is_complete(&self, samples: &Samples<'_>) -> bool {
        samples.valid.len() >= self.header.pairs_count as usize
            && samples.invalid.iter().all(|(_, fault)| fault.class.is_rerun())
    }
}

fn said(row: &Row) -> &str {
    if row.fault.is_some() { &row.output } else { "" }
}

/// What stopped the case, or made a pair of it invalid: the first of each class.
fn faults(campaign: &Campaign, samples: &Samples<'_>) -> Vec<Check> {
    let scopes = [
        (Scope::Fixture, "the fixture"),
        (Scope::Prepare, "the preparation"),
        (Scope::Warmup, "a warm-up"),
        (Scope::Work, "the count of work"),
    ];
    let mut found: Vec<(Fault, &str)> = Vec::new();
    for (row, (_, what)) in samples
        .rows
        .iter()
        .filter_map(|row| Some((row, scopes.iter().find(|(scope, _)| *scope == row.scope)?)))
    {
        let arm = row.arm.map_or(String::new(), |arm| format!(" of the {}", arm.word()));
        let fault = row.fault.as_ref().filter(|fault| fault.class != Class::Unproved);
        found.extend(fault.map(|fault| {
            (fault.class.because(format!("{what}{arm}: {}", fault.reason)), said(row))
        }));
    }
    for (attempt, fault) in &samples.invalid {
        let row = samples.rows.iter().find(|row| {
            row.scope == Scope::Measure && row.attempt == *attempt && row.fault.is_some()
        });
        found.push((
            fault.class.because(format!("pair {}: {}", attempt + 1, fault.reason)),
            row.map_or("", |row| said(row)),
        ));
    }
    // The quick form has no contract that a command could break, so it has only failed to measure.
    let broken =
        if campaign.header.form == Form::Quick { Status::CouldNotRun } else { Status::Fail };
    let classes = [
        (Class::Inauthentic, "samples", "authentic", Status::Fail, INVALID),
        (Class::Hard, "samples", "ran", broken, HARD),
        (Class::Exhausted, "resource", "memory", Status::Fail, HARD),
        (Class::Unready, "samples", "ready", Status::CouldNotRun, ""),
    ];
    let check = |(class, domain, name, status, label): (Class, &str, &str, Status, &str)| {
        let (fault, output) = found.iter().find(|(fault, _)| fault.class == class)?;
        let id = &samples.case.id;
        Some(
            Check::new(format!("{domain}/{id}/{name}"), status, format!("{id}: {}", fault.reason))
                .note("it said", output)
                .note(CLASS, label),
        )
    };
    classes.into_iter().filter_map(check).collect()
}

fn in_columns(table: &[Vec<String>]) -> Vec<String> {
    let full = table.iter().map(Vec::len).max().unwrap_or(0);
    // The reason for a null runs across the columns.
    let width = |column: usize| {
        let cells = table.iter().filter(|line| column + 1 < line.len());
        cells.map(|line| line[column].chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..full).map(width).collect();
    let line = |line: &Vec<String>| {
        line.iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    table.iter().map(line).collect()
}

/// How many pairs there are, and their figures.
fn sampled(campaign: &Campaign, samples: &Samples<'_>) -> Check {
    let (family, case, count) = (samples.family, &samples.case, samples.valid.len() as u64);
    let (id, noun) = (
        format!("samples/{}/complete", case.id),
        if family.baseline.is_some() { "pair" } else { "sample" },
    );
    let mut check = if campaign.is_complete(samples) {
        let cache = if case.cache == Cache::Cold { "proved cold" } else { "warm" };
        Check::new(id, Status::Pass, format!("{}: {}, {cache}", case.id, counted(count, noun)))
    } else {
        let message = format!(
            "{}: it needs {}, and has {count} valid",
            case.id,
            counted(campaign.header.pairs_count.into(), noun)
        );
        Check::new(id, Status::CouldNotRun, message).note(CLASS, INVALID)
    };
    if let Some((_, fault)) =
        samples.invalid.iter().find(|(_, fault)| fault.class == Class::Unproved)
    {
        check = check.note(
            "invalid",
            format!(
                "{}, kept and not counted. First, {}",
                counted(samples.invalid.len() as u64, noun),
                fault.reason
            ),
        );
    }
    let Ok(wall) = samples.figure(WALL) else { return check };
    let is_gated =
        |metric: &String| family.gates_of(case.scenario).any(|gate| gate.metric == *metric);
    let is_idle = |metric: &String| {
        samples
            .figure(metric)
            .is_ok_and(|figure| figure.raw.iter().flatten().all(|&value| value == 0.0))
    };
    let is_detail = |metric: &String| {
        ["external_user", "external_system", "sampling_first", "sampling_last", "sampling_interval"]
            .iter()
            .any(|start| metric.starts_with(start))
            || meter::is_resource(metric) && is_idle(metric)
    };
    let shown: Vec<String> = samples
        .metrics()
        .into_iter()
        .filter(|metric| is_gated(metric) || !is_detail(metric))
        .collect();
    check.detail.excerpt = in_columns(&samples.table(&shown));
    let timed = shown
        .iter()
        .find(|metric| is_gated(metric) && Unit::of(metric) == Some(Unit::Time))
        .map_or(WALL, String::as_str);
    for (raw, &side) in
        samples.figure(timed).iter().flat_map(|figure| &figure.raw).zip(family.sides())
    {
        let times: Vec<String> =
            raw.iter().take(MOST_RAW_SHOWN).map(|&time| Unit::Time.show(time)).collect();
        let lines: Vec<String> = times.chunks(RAW_IN_A_LINE).map(|line| line.join(", ")).collect();
        let more = if raw.len() > MOST_RAW_SHOWN { "\nand more, which --csv writes" } else { "" };
        check = check.note(Side::word(side), format!("{timed}:\n{}{more}", lines.join("\n")));
    }
    if let (Method::Interval(percent), Some(_)) = (wall.method, wall.interval()) {
        check = check.note(
            "ratio",
            format!(
                "the median of candidate over baseline in each pair, with its {percent}% interval"
            ),
        );
    }
    let host = &campaign.header.host;
    let fixture =
        samples.rows.iter().find(|row| row.fixture.is_some()).map_or("", |row| &row.ending);
    let is_flagged = campaign.header.form == Form::BuiltIn || host.is_debug();
    check
        .note("fixture", fixture)
        .note("kernel", if is_flagged { host.kernel_line() } else { String::new() })
}

/// The verifier and the clean-up.
fn steps(campaign: &Campaign, samples: &Samples<'_>) -> Vec<Check> {
    let id = &samples.case.id;
    let is_quick = campaign.header.form == Form::Quick;
    let step = |scope: Scope, name: &str, passed: &str| {
        let (domain, name) = name.split_once('/')?;
        let rows: Vec<&&Row> = samples.rows.iter().filter(|row| row.scope == scope).collect();
        let check = |status: Status, message: String| {
            Check::new(format!("{domain}/{id}/{name}"), status, format!("{id}: {message}"))
        };
        let Some((row, fault)) = rows.iter().find_map(|row| Some((row, row.fault.as_ref()?)))
        else {
            let passed =
                check(Status::Pass, format!("{passed} {}", counted(rows.len() as u64, "time")));
            return (!rows.is_empty())
                .then(|| if scope == Scope::Verify { passed } else { passed.quietly() });
        };
        let (status, class) = match fault.class {
            Class::Unready => (Status::CouldNotRun, ""),
            _ if is_quick => (Status::Warn, ""),
            _ => (Status::Fail, FAILURE),
        };
        let place = row.arm.map_or(String::new(), |arm| {
            format!("after the {} of pair {}, ", arm.word(), row.attempt + 1)
        });
        Some(
            check(status, format!("{place}{}", fault.reason))
                .note("it said", said(row))
                .note(CLASS, class),
        )
    };
    let steps = [
        (
            Scope::Control,
            "verification/control",
            "the verifier rejected a directory in which nothing had run,",
        ),
        (Scope::Verify, "verification/result", "the verifier passed"),
        (Scope::Cleanup, "cleanup/clean", "nothing was left,"),
    ];
    let mut checks: Vec<Check> =
        steps.into_iter().filter_map(|(scope, name, passed)| step(scope, name, passed)).collect();
    if let Some(memory) = samples.family.memory().filter(|_| campaign.is_complete(samples)) {
        let kills = if memory.cgroup {
            ", and no OOM kill"
        } else {
            ". With no cgroup, OOM kills are not counted"
        };
        checks.push(
            Check::new(
                format!("resource/{id}/memory"),
                Status::Pass,
                format!("{id}: no swap was seen{kills}"),
            )
            .quietly(),
        );
    }
    checks
}

fn custody(campaign: &Campaign) -> Option<Check> {
    let id = "custody/unchanged";
    let closing = campaign.rows.iter().find(|row| row.scope == Scope::Custody);
    (campaign.header.form != Form::Quick).then(|| match closing.map(|row| &row.fault) {
        None => {
            Check::new(id, Status::CouldNotRun, "the campaign did not finish. Its samples are kept")
        }
        Some(Some(fault)) => Check::new(id, Status::Fail, &fault.reason).note(CLASS, INVALID),
        Some(None) => {
            Check::new(id, Status::Pass, "no source, program or identity changed during the run")
                .quietly()
        }
    })
}

fn has_class(check: &Check, class: &str) -> bool {
    check.detail.notes.iter().any(|(label, text)| label == CLASS && text == class)
}

pub(crate) fn is_tolerated(check: &Check) -> bool {
    has_class(check, TOLERATED)
}

/// Each check comes with whether it is waived.
fn status_of(domain: &str, judged: &[(Check, bool)]) -> &'static str {
    let own = || judged.iter().filter(|(check, _)| check.id.split('/').next() == Some(domain));
    let has = |status: Status| own().any(|(check, is_waived)| check.status == status && !is_waived);
    let worst =
        [Status::Fail, Status::CouldNotRun, Status::Warn].into_iter().find(|&status| has(status));
    match worst {
        Some(status) => status.label(),
        None if own().any(|(_, is_waived)| *is_waived) => "WAIVED",
        None if has(Status::Pass) => Status::Pass.label(),
        None => "not judged",
    }
}

fn admission(campaign: &Campaign, judged: &[(Check, bool)]) -> Check {
    let header = &campaign.header;
    let stands = |(check, is_waived): &&(Check, bool)| match check.status {
        Status::Pass | Status::Skipped => false,
        _ => !(is_tolerated(check) || *is_waived && has_class(check, NO_GO)),
    };
    let obstacles: Vec<&Check> = judged.iter().filter(stands).map(|(check, _)| check).collect();
    let worst = [Status::Fail, Status::CouldNotRun, Status::Warn]
        .into_iter()
        .find(|&status| obstacles.iter().any(|check| check.status == status));
    if !header.exploratory.is_empty() {
        let is_whole = header.cases.len() == campaign.family.cases().len()
            && header.form == Form::File
            && !header.exploratory.iter().any(|why| why.starts_with("--"));
        let message =
            format!("not admitted, as the run is exploratory: {}", header.exploratory.join("; "));
        return Check::new(
            ADMISSION,
            if is_whole { Status::Warn } else { Status::Skipped },
            message,
        )
        .note(CLASS, "valid diagnostic");
    }
    let ids: Vec<&str> = obstacles.iter().map(|check| check.id.as_str()).collect();
    match worst {
        Some(status) => {
            Check::new(ADMISSION, status, format!("not admitted, because of {}", ids.join(", ")))
                .note(
                    "waivers",
                    if judged.iter().filter(stands).any(|(_, is_waived)| *is_waived) {
                        "only a missed performance target can be waived"
                    } else {
                        ""
                    },
                )
        }
        None => Check::new(
            ADMISSION,
            Status::Pass,
            format!(
                "admitted: {}, complete and frozen",
                counted(header.cases.len() as u64, "case")
            ),
        )
        .note("family", format!("sha256 {}", header.family_sha256))
        .note("commit", header.contract_commit.as_deref().unwrap_or_default())
        .note("unverified", campaign.family.steps().unverified.as_ref().map_or("", |why| &why.0)),
    }
}
