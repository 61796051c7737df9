//! Turns a campaign's rows into checks, a status for each domain, and the admission check.
//!
//! A run is *admitted* when it is complete, was committed in advance and passed. Only an admitted
//! run can support a published claim.

mod gates;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::Run;

use crate::comparison::{CaseSamples, ComparisonMethod};
use crate::family::{ArmSide, PageCacheState};
use crate::metrics::{self, WALL_TIME};
use crate::records::{
    BenchCampaign, FamilyOrigin, SampleFault, SampleFaultClass, SampleRow, SampleStep,
};
use crate::units::MetricUnit;

pub(crate) const ADMISSION: &str = "admission";
/// The first component of a check id. The report gives each of these domains its own status.
const DOMAINS: [&str; 6] =
    ["samples", "performance", "verification", "resource", "cleanup", "custody"];
const MAX_TIMES_SHOWN: usize = 40;
const TIMES_PER_LINE: usize = 10;

/// The label of the note that says which class of failure a check belongs to.
const CLASS_LABEL: &str = "class";
const VALID_NO_GO: &str = "valid no-go";
const TOLERATED: &str = "tolerated";
const VALID_FAILURE: &str = "valid failure";
const INVALID_EVIDENCE: &str = "invalid evidence";
const HARD_FAILURE: &str = "hard failure";

/// Reports the checks and counts of `campaign`, together with `extra_checks` made elsewhere.
/// Returns the admission check, which the quick form does not have.
pub(crate) fn evaluate(
    campaign: &BenchCampaign,
    extra_checks: Vec<Check>,
    run: &Run,
) -> Option<Check> {
    let (cases, mut checks) = (campaign.samples(), Vec::new());
    for samples in &cases {
        checks.extend(fault_checks(campaign, samples));
        checks.push(completeness_check(campaign, samples));
        if campaign.is_complete(samples) {
            checks.extend(gates::case_checks(samples));
        }
        checks.extend(step_checks(campaign, samples));
    }
    checks.extend(gates::scaling_checks(campaign, &cases));
    checks.extend(custody_check(campaign).into_iter().chain(extra_checks));
    let with_waivers: Vec<(Check, bool)> =
        checks.into_iter().map(|check| (check.clone(), run.excuses(&check))).collect();
    for (check, _) in &with_waivers {
        report(check.clone(), run);
    }
    run.count("pairs_count", cases.iter().map(|samples| samples.valid.len() as u64).sum());
    run.count(
        "invalid_pairs_count",
        cases.iter().map(|samples| samples.invalid.len() as u64).sum(),
    );
    if campaign.header.form == FamilyOrigin::Quick {
        let stats = cases.first().and_then(|samples| samples.stats(WALL_TIME).ok());
        if let Some((candidate, paired)) =
            stats.and_then(|stats| Some((stats.candidate, stats.paired?)))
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
            run.mark_prefix_not_run(&format!("{domain}/{part}/"));
        }
    }
    DOMAINS.into_iter().for_each(|domain| run.note(domain, domain_status(domain, &with_waivers)));
    let admission = admission_check(campaign, &with_waivers);
    report(admission.clone(), run);
    Some(admission)
}

/// Reports `check`, marking a warning as informational. A warning from `bench` describes a
/// measurement, and the admission check decides whether that measurement may support a claim.
pub(crate) fn report(check: Check, run: &Run) {
    match check.status {
        Status::Warn => run.check(check.into_warning(WarningKind::Information)),
        _ => run.check(check),
    }
}

impl BenchCampaign {
    /// Whether a case has all the valid pairs that it needs, and no fault ended it early.
    pub(crate) fn is_complete(&self, samples: &CaseSamples<'_>) -> bool {
        samples.valid.len() >= self.header.pairs_count as usize
            && samples.invalid.iter().all(|(_, fault)| fault.class.allows_rerun())
    }
}

fn fault_output(row: &SampleRow) -> &str {
    if row.fault.is_some() { &row.output } else { "" }
}

/// One check for the first fault of each class that stopped the case or invalidated a pair.
fn fault_checks(campaign: &BenchCampaign, samples: &CaseSamples<'_>) -> Vec<Check> {
    let scopes = [
        (SampleStep::Fixture, "the fixture"),
        (SampleStep::Prepare, "the preparation"),
        (SampleStep::Warmup, "a warm-up"),
        (SampleStep::Work, "the work-counting run"),
    ];
    let mut faults: Vec<(SampleFault, &str)> = Vec::new();
    for (row, (_, what)) in samples
        .rows
        .iter()
        .filter_map(|row| Some((row, scopes.iter().find(|(scope, _)| *scope == row.scope)?)))
    {
        let arm = row.arm.map_or(String::new(), |arm| format!(" of the {}", arm.name()));
        let fault = row.fault.as_ref().filter(|fault| fault.class != SampleFaultClass::Unproved);
        faults.extend(fault.map(|fault| {
            (fault.class.fault(format!("{what}{arm}: {}", fault.reason)), fault_output(row))
        }));
    }
    for (attempt, fault) in &samples.invalid {
        let row = samples.rows.iter().find(|row| {
            row.scope == SampleStep::Measure && row.attempt == *attempt && row.fault.is_some()
        });
        faults.push((
            fault.class.fault(format!("pair {}: {}", attempt + 1, fault.reason)),
            row.map_or("", |row| fault_output(row)),
        ));
    }
    // The quick form has no contract to break, so a failing command only means that nothing could
    // be measured.
    let hard_status = if campaign.header.form == FamilyOrigin::Quick {
        Status::CouldNotRun
    } else {
        Status::Fail
    };
    let classes = [
        (SampleFaultClass::Inauthentic, "samples", "authentic", Status::Fail, INVALID_EVIDENCE),
        (SampleFaultClass::Hard, "samples", "ran", hard_status, HARD_FAILURE),
        (SampleFaultClass::Exhausted, "resource", "memory", Status::Fail, HARD_FAILURE),
        (SampleFaultClass::Unready, "samples", "ready", Status::CouldNotRun, ""),
    ];
    let check =
        |(class, domain, name, status, label): (SampleFaultClass, &str, &str, Status, &str)| {
            let (fault, output) = faults.iter().find(|(fault, _)| fault.class == class)?;
            let id = &samples.case.id;
            Some(
                Check::new(
                    format!("{domain}/{id}/{name}"),
                    status,
                    format!("{id}: {}", fault.reason),
                )
                .note("it said", output)
                .note(CLASS_LABEL, label),
            )
        };
    classes.into_iter().filter_map(check).collect()
}

fn align_columns(table: &[Vec<String>]) -> Vec<String> {
    let columns = table.iter().map(Vec::len).max().unwrap_or(0);
    // The last cell of a row does not set a width: the reason for a null spans several columns.
    let width = |column: usize| {
        let cells = table.iter().filter(|line| column + 1 < line.len());
        cells.map(|line| line[column].chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..columns).map(width).collect();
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

/// The check that a case has enough valid pairs. Its details show the case's results.
fn completeness_check(campaign: &BenchCampaign, samples: &CaseSamples<'_>) -> Check {
    let (family, case, count) = (samples.family, &samples.case, samples.valid.len() as u64);
    let (id, noun) = (
        format!("samples/{}/complete", case.id),
        if family.baseline.is_some() { "pair" } else { "sample" },
    );
    let mut check = if campaign.is_complete(samples) {
        let cache = if case.cache == PageCacheState::Cold {
            "page cache proved cold"
        } else {
            "page cache warm"
        };
        Check::new(id, Status::Pass, format!("{}: {}, {cache}", case.id, pluralize(count, noun)))
    } else {
        let message = format!(
            "{}: the case needs {}, but has only {count} valid",
            case.id,
            pluralize(campaign.header.pairs_count, noun)
        );
        Check::new(id, Status::CouldNotRun, message).note(CLASS_LABEL, INVALID_EVIDENCE)
    };
    if let Some((_, fault)) =
        samples.invalid.iter().find(|(_, fault)| fault.class == SampleFaultClass::Unproved)
    {
        check = check.note(
            "invalid",
            format!(
                "{}, kept in the evidence but not counted. The first reason: {}",
                pluralize(samples.invalid.len() as u64, noun),
                fault.reason
            ),
        );
    }
    let Ok(wall) = samples.stats(WALL_TIME) else { return check };
    let is_gated =
        |metric: &String| family.gates_of(case.scenario).any(|gate| gate.metric == *metric);
    let is_always_zero = |metric: &String| {
        samples
            .stats(metric)
            .is_ok_and(|stats| stats.raw.iter().flatten().all(|&value| value == 0.0))
    };
    let is_detail = |metric: &String| {
        ["external_user", "external_system", "sampling_first", "sampling_last", "sampling_interval"]
            .iter()
            .any(|start| metric.starts_with(start))
            || metrics::is_resource(metric) && is_always_zero(metric)
    };
    let shown: Vec<String> = samples
        .metric_names()
        .into_iter()
        .filter(|metric| is_gated(metric) || !is_detail(metric))
        .collect();
    check.detail.excerpt = align_columns(&samples.table(&shown));
    let timed = shown
        .iter()
        .find(|metric| is_gated(metric) && MetricUnit::of(metric) == Some(MetricUnit::Time))
        .map_or(WALL_TIME, String::as_str);
    for (raw, &side) in samples.stats(timed).iter().flat_map(|stats| &stats.raw).zip(family.sides())
    {
        let times: Vec<String> =
            raw.iter().take(MAX_TIMES_SHOWN).map(|&time| MetricUnit::Time.format(time)).collect();
        let lines: Vec<String> = times.chunks(TIMES_PER_LINE).map(|line| line.join(", ")).collect();
        let more =
            if raw.len() > MAX_TIMES_SHOWN { "\nand more: --csv writes all of them" } else { "" };
        check = check.note(ArmSide::name(side), format!("{timed}:\n{}{more}", lines.join("\n")));
    }
    if let (ComparisonMethod::Interval(percent), Some(_)) = (wall.method, wall.interval()) {
        check = check.note(
            "ratio",
            format!(
                "the median of candidate / baseline over the pairs, with its {percent}% confidence interval"
            ),
        );
    }
    let host = &campaign.header.host;
    let fixture =
        samples.rows.iter().find(|row| row.fixture.is_some()).map_or("", |row| &row.ending);
    let shows_kernel = campaign.header.form == FamilyOrigin::BuiltIn || host.is_debug();
    check
        .note("fixture", fixture)
        .note("kernel", if shows_kernel { host.describe_kernel() } else { String::new() })
}

/// The checks for a case's verifier, its control, the clean-up and memory exhaustion.
fn step_checks(campaign: &BenchCampaign, samples: &CaseSamples<'_>) -> Vec<Check> {
    let id = &samples.case.id;
    let is_quick = campaign.header.form == FamilyOrigin::Quick;
    let step = |scope: SampleStep, name: &str, passed: &str| {
        let (domain, name) = name.split_once('/')?;
        let rows: Vec<&&SampleRow> = samples.rows.iter().filter(|row| row.scope == scope).collect();
        let check = |status: Status, message: String| {
            Check::new(format!("{domain}/{id}/{name}"), status, format!("{id}: {message}"))
        };
        let Some((row, fault)) = rows.iter().find_map(|row| Some((row, row.fault.as_ref()?)))
        else {
            let passed =
                check(Status::Pass, format!("{passed} {}", pluralize(rows.len() as u64, "time")));
            return (!rows.is_empty())
                .then(|| if scope == SampleStep::Verify { passed } else { passed.into_quiet() });
        };
        let (status, class) = match fault.class {
            SampleFaultClass::Unready => (Status::CouldNotRun, ""),
            _ if is_quick => (Status::Warn, ""),
            _ => (Status::Fail, VALID_FAILURE),
        };
        let prefix = row.arm.map_or(String::new(), |arm| {
            format!("after the {} of pair {}, ", arm.name(), row.attempt + 1)
        });
        Some(
            check(status, format!("{prefix}{}", fault.reason))
                .note("it said", fault_output(row))
                .note(CLASS_LABEL, class),
        )
    };
    let steps = [
        (
            SampleStep::Control,
            "verification/control",
            "the verifier rightly failed where the command had not run,",
        ),
        (SampleStep::Verify, "verification/result", "the verifier passed"),
        (SampleStep::Cleanup, "cleanup/clean", "the clean-up succeeded"),
    ];
    let mut checks: Vec<Check> =
        steps.into_iter().filter_map(|(scope, name, passed)| step(scope, name, passed)).collect();
    if let Some(memory) = samples.family.memory().filter(|_| campaign.is_complete(samples)) {
        let kills = if memory.cgroup {
            ", and no OOM kill"
        } else {
            ". Without a cgroup, OOM kills are not counted"
        };
        checks.push(
            Check::new(
                format!("resource/{id}/memory"),
                Status::Pass,
                format!("{id}: no swapping was seen{kills}"),
            )
            .into_quiet(),
        );
    }
    checks
}

fn custody_check(campaign: &BenchCampaign) -> Option<Check> {
    let id = "custody/unchanged";
    let custody_row = campaign.rows.iter().find(|row| row.scope == SampleStep::Custody);
    (campaign.header.form != FamilyOrigin::Quick).then(|| match custody_row.map(|row| &row.fault) {
        None => Check::new(
            id,
            Status::CouldNotRun,
            "the campaign did not finish. The samples taken so far are kept",
        ),
        Some(Some(fault)) => {
            Check::new(id, Status::Fail, &fault.reason).note(CLASS_LABEL, INVALID_EVIDENCE)
        }
        Some(None) => {
            Check::new(id, Status::Pass, "no source, program or identity changed during the run")
                .into_quiet()
        }
    })
}

fn has_class(check: &Check, class: &str) -> bool {
    check.detail.notes.iter().any(|(label, text)| label == CLASS_LABEL && text == class)
}

pub(crate) fn is_tolerated(check: &Check) -> bool {
    has_class(check, TOLERATED)
}

/// The label of the worst status in `domain`. Each check is paired with whether it is waived.
fn domain_status(domain: &str, with_waivers: &[(Check, bool)]) -> &'static str {
    let in_domain =
        || with_waivers.iter().filter(|(check, _)| check.id.split('/').next() == Some(domain));
    let has =
        |status: Status| in_domain().any(|(check, is_waived)| check.status == status && !is_waived);
    let worst =
        [Status::Fail, Status::CouldNotRun, Status::Warn].into_iter().find(|&status| has(status));
    match worst {
        Some(status) => status.label(),
        None if in_domain().any(|(_, is_waived)| *is_waived) => "WAIVED",
        None if has(Status::Pass) => Status::Pass.label(),
        None => "not judged",
    }
}

/// The check that says whether the run may support claims. A tolerated regression or a waived
/// performance gate does not prevent admission.
fn admission_check(campaign: &BenchCampaign, with_waivers: &[(Check, bool)]) -> Check {
    let header = &campaign.header;
    let blocks_admission = |(check, is_waived): &&(Check, bool)| match check.status {
        Status::Pass | Status::Skipped => false,
        _ => !(is_tolerated(check) || *is_waived && has_class(check, VALID_NO_GO)),
    };
    let obstacles: Vec<&Check> =
        with_waivers.iter().filter(blocks_admission).map(|(check, _)| check).collect();
    let worst = [Status::Fail, Status::CouldNotRun, Status::Warn]
        .into_iter()
        .find(|&status| obstacles.iter().any(|check| check.status == status));
    if !header.exploratory.is_empty() {
        let is_full_run = header.cases.len() == campaign.family.cases().len()
            && header.form == FamilyOrigin::File
            && !header.exploratory.iter().any(|why| why.starts_with("--"));
        let message = format!(
            "not admitted, because the run is exploratory: {}",
            header.exploratory.join("; ")
        );
        return Check::new(
            ADMISSION,
            if is_full_run { Status::Warn } else { Status::Skipped },
            message,
        )
        .note(CLASS_LABEL, "valid diagnostic");
    }
    let ids: Vec<&str> = obstacles.iter().map(|check| check.id.as_str()).collect();
    match worst {
        Some(status) => {
            Check::new(ADMISSION, status, format!("not admitted, because of {}", ids.join(", ")))
                .note(
                    "waivers",
                    if with_waivers.iter().filter(blocks_admission).any(|(_, is_waived)| *is_waived)
                    {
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
                "admitted: the family is committed, and it ran in full ({})",
                pluralize(header.cases.len() as u64, "case")
            ),
        )
        .note("family", format!("sha256 {}", header.family_sha256))
        .note("commit", header.contract_commit.as_deref().unwrap_or_default())
        .note("unverified", campaign.family.steps().unverified.as_ref().map_or("", |why| &why.0)),
    }
}
