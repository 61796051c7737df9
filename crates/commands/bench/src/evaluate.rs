//! Turns a campaign's rows into checks, a status for each domain, and the admission check.
//!
//! A run is *admitted* when it is complete, was committed in advance and passed. Only an admitted
//! run can support a published claim.

mod gates;
mod results;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::Run;

use self::BenchFailureClass::{
    HardFailure, InvalidEvidence, Tolerated, ValidDiagnostic, ValidFailure, ValidNoGo,
};
use crate::comparison::CaseSamples;
use crate::family::PageCacheState;
use crate::metrics::WALL_TIME;
use crate::records::SampleFailureKind::{Exhausted, Hard, Inauthentic, Unproved, Unready};
use crate::records::{BenchCampaign, FamilyOrigin, SampleFailure, SampleRow, SampleStep};

pub(crate) const ADMISSION: &str = "admission";
/// The first component of a check id. The report gives each of these domains its own status.
const DOMAINS: [&str; 6] =
    ["samples", "performance", "verification", "resource", "cleanup", "custody"];

const CLASS_NOTE: &str = "class";

/// Why a benchmark check did not pass. It is stored in the evidence as the check's `class` note.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BenchFailureClass {
    ValidDiagnostic,
    /// A missed performance gate, which is the only failure that can be waived.
    ValidNoGo,
    Tolerated,
    ValidFailure,
    InvalidEvidence,
    HardFailure,
    DocumentationFailure,
}

impl BenchFailureClass {
    fn name(self) -> &'static str {
        match self {
            Self::ValidDiagnostic => "valid diagnostic",
            Self::ValidNoGo => "valid no-go",
            Self::Tolerated => "tolerated",
            Self::ValidFailure => "valid failure",
            Self::InvalidEvidence => "invalid evidence",
            Self::HardFailure => "hard failure",
            Self::DocumentationFailure => "documentation failure",
        }
    }

    pub(crate) fn mark(self, check: Check) -> Check {
        check.note(CLASS_NOTE, self.name())
    }

    /// Whether a check that was read back from evidence has this class.
    pub(crate) fn is_stored_in(self, check: &Check) -> bool {
        check.detail.notes.iter().any(|(label, text)| label == CLASS_NOTE && text == self.name())
    }
}

/// A check of a live run, with the class that decides whether it prevents admission.
struct BenchCheck {
    check: Check,
    /// Set only for a gate's check. Any other check that does not pass prevents admission.
    class: Option<BenchFailureClass>,
}

impl BenchCheck {
    fn classified(check: Check, class: BenchFailureClass) -> Self {
        Self { check: class.mark(check), class: Some(class) }
    }
}

impl From<Check> for BenchCheck {
    fn from(check: Check) -> Self {
        Self { check, class: None }
    }
}

/// Reports the checks and counts of `campaign`, together with `extra_checks` made elsewhere.
/// Returns the admission check, which the quick form does not have. `wants_admission` says whether
/// the user asked for a run that can be admitted.
pub(crate) fn evaluate(
    campaign: &BenchCampaign,
    extra_checks: Vec<Check>,
    wants_admission: bool,
    run: &Run,
) -> Option<Check> {
    // A warning describes a measurement. The admission decides whether that can support a claim.
    let report =
        |check: &Check| run.check(check.clone().with_warning_kind(WarningKind::Information));
    let is_quick = campaign.header.form == FamilyOrigin::Quick;
    let cases = campaign.samples();
    let mut checks: Vec<BenchCheck> = Vec::new();
    for samples in &cases {
        let is_complete = campaign.is_complete(samples);
        checks.extend(fault_checks(samples, is_quick).into_iter().map(BenchCheck::from));
        checks
            .push(results::add_to(completeness_check(campaign, samples), campaign, samples).into());
        if is_complete {
            checks.extend(gates::case_checks(samples));
        }
        checks.extend(step_checks(samples, is_quick).into_iter().map(BenchCheck::from));
        if let (Some(memory), true) = (campaign.family.memory(), is_complete) {
            let kills = if memory.cgroup {
                ", and no OOM kill"
            } else {
                ". Without a cgroup, OOM kills are not counted"
            };
            let message = format!("no swapping was seen{kills}");
            let check = case_check(samples, ["resource", "memory"], Status::Pass, &message);
            checks.push(check.into_quiet().into());
        }
    }
    if !is_quick {
        checks.extend(gates::scaling_checks(campaign, &cases));
        checks.push(custody_check(campaign).into());
    }
    checks.extend(extra_checks.into_iter().map(BenchCheck::from));
    let with_waivers = Vec::from_iter(checks.iter().map(|it| (it, run.excuses(&it.check))));
    for BenchCheck { check, .. } in &checks {
        report(check);
    }
    run.count("pairs_count", cases.iter().map(|case| case.valid.len() as u64).sum());
    run.count("invalid_pairs_count", cases.iter().map(|case| case.invalid.len() as u64).sum());
    if is_quick {
        let stats = cases.first()?.stats(WALL_TIME).ok()?;
        run.count("baseline_median_ns", stats.paired?.baseline.median() as u64);
        run.count("candidate_median_ns", stats.candidate.median() as u64);
        return None;
    }
    let mut unselected = campaign.family.cases();
    unselected.retain(|case| !campaign.header.cases.contains(&case.id));
    for domain in DOMAINS {
        for part in unselected.iter().flat_map(|case| [&case.id, &case.scenario.id.0]) {
            run.mark_prefix_not_run(&format!("{domain}/{part}/"));
        }
        run.note(domain, domain_status(domain, &with_waivers));
    }
    let admission = admission_check(campaign, &with_waivers, wants_admission);
    report(&admission);
    Some(admission)
}

impl BenchCampaign {
    /// Whether a case has all the valid pairs that it needs, and no fault ended it early.
    pub(crate) fn is_complete(&self, samples: &CaseSamples<'_>) -> bool {
        samples.valid.len() >= self.header.pairs_count as usize
            && samples.invalid.iter().all(|(_, fault)| fault.class.allows_rerun())
    }
}

/// A check with the id `DOMAIN/CASE/NAME`, whose message starts with the case's id.
fn case_check(
    samples: &CaseSamples<'_>,
    [domain, name]: [&str; 2],
    status: Status,
    message: &str,
) -> Check {
    let id = &samples.case.id;
    Check::new(format!("{domain}/{id}/{name}"), status, format!("{id}: {message}"))
}

/// One check for the first fault of each class that stopped the case or invalidated a pair.
fn fault_checks(samples: &CaseSamples<'_>, is_quick: bool) -> Vec<Check> {
    let mut faults: Vec<(String, &SampleFailure, &str)> = Vec::new();
    for row in &samples.rows {
        let Some(fault) = &row.fault else { continue };
        let step = match row.scope {
            SampleStep::Fixture => "the fixture",
            SampleStep::Prepare => "the preparation",
            SampleStep::Warmup => "a warm-up",
            SampleStep::Work => "the work-counting run",
            _ => continue,
        };
        let arm = row.arm.map_or(String::new(), |arm| format!(" of the {}", arm.name()));
        faults.push((format!("{step}{arm}"), fault, &row.output));
    }
    for (attempt, fault) in &samples.invalid {
        let row = samples.rows.iter().find(|row| {
            row.scope == SampleStep::Measure && row.attempt == *attempt && row.fault.is_some()
        });
        faults.push((format!("pair {}", attempt + 1), fault, row.map_or("", |row| &row.output)));
    }
    // The quick form has no contract to break, so a failing command only means that nothing could
    // be measured.
    let hard_status = if is_quick { Status::CouldNotRun } else { Status::Fail };
    let mut checks = Vec::new();
    for (kind, id, status, class) in [
        (Inauthentic, ["samples", "authentic"], Status::Fail, Some(InvalidEvidence)),
        (Hard, ["samples", "ran"], hard_status, Some(HardFailure)),
        (Exhausted, ["resource", "memory"], Status::Fail, Some(HardFailure)),
        (Unready, ["samples", "ready"], Status::CouldNotRun, None),
    ] {
        if let Some((step, fault, output)) = faults.iter().find(|it| it.1.class == kind) {
            let check = case_check(samples, id, status, &format!("{step}: {}", fault.reason));
            let class = class.map_or("", BenchFailureClass::name);
            checks.push(check.note("it said", output).note(CLASS_NOTE, class));
        }
    }
    checks
}

/// The check that a case has enough valid pairs.
fn completeness_check(campaign: &BenchCampaign, samples: &CaseSamples<'_>) -> Check {
    let id = ["samples", "complete"];
    let count = samples.valid.len();
    let noun = if samples.family.baseline.is_some() { "pair" } else { "sample" };
    let check = if campaign.is_complete(samples) {
        let cache = if samples.case.cache == PageCacheState::Cold { "proved cold" } else { "warm" };
        let message = format!("{}, page cache {cache}", pluralize(count, noun));
        case_check(samples, id, Status::Pass, &message)
    } else {
        let needed = pluralize(campaign.header.pairs_count, &format!("valid {noun}"));
        let message = format!("the case has {count} of the {needed} that it needs");
        InvalidEvidence.mark(case_check(samples, id, Status::CouldNotRun, &message))
    };
    let mut faults = samples.invalid.iter().map(|(_, fault)| fault);
    let Some(first) = faults.find(|fault| fault.class == Unproved) else { return check };
    let (invalid, reason) = (pluralize(samples.invalid.len(), noun), &first.reason);
    let note =
        format!("{invalid}, kept in the evidence but not counted. The first reason: {reason}");
    check.note("invalid", note)
}

/// The checks for a case's verifier, the verifier's control and the clean-up.
fn step_checks(samples: &CaseSamples<'_>, is_quick: bool) -> Vec<Check> {
    const CONTROL_PASSED: &str = "the verifier rightly failed where the command had not run,";
    let mut checks = Vec::new();
    for (step, id, passed) in [
        (SampleStep::Control, ["verification", "control"], CONTROL_PASSED),
        (SampleStep::Verify, ["verification", "result"], "the verifier passed"),
        (SampleStep::Cleanup, ["cleanup", "clean"], "the clean-up succeeded"),
    ] {
        let rows: Vec<&&SampleRow> = samples.rows.iter().filter(|row| row.scope == step).collect();
        if let Some((row, fault)) = rows.iter().find_map(|row| Some((row, row.fault.as_ref()?))) {
            let prefix = row.arm.map_or(String::new(), |arm| {
                format!("after the {} of pair {}, ", arm.name(), row.attempt + 1)
            });
            let message = prefix + &fault.reason;
            let check =
                |status| case_check(samples, id, status, &message).note("it said", &row.output);
            checks.push(match fault.class {
                Unready => check(Status::CouldNotRun),
                _ if is_quick => check(Status::Warn),
                _ => ValidFailure.mark(check(Status::Fail)),
            });
        } else if !rows.is_empty() {
            let message = format!("{passed} {}", pluralize(rows.len(), "time"));
            let check = case_check(samples, id, Status::Pass, &message);
            checks.push(if step == SampleStep::Verify { check } else { check.into_quiet() });
        }
    }
    checks
}

fn custody_check(campaign: &BenchCampaign) -> Check {
    let check = |status, message: &str| Check::new("custody/unchanged", status, message);
    match campaign.rows.iter().find(|row| row.scope == SampleStep::Custody).map(|row| &row.fault) {
        None => check(
            Status::CouldNotRun,
            "the campaign did not finish. The samples taken so far are kept",
        ),
        Some(Some(fault)) => InvalidEvidence.mark(check(Status::Fail, &fault.reason)),
        Some(None) => check(Status::Pass, "no source, program or identity changed during the run")
            .into_quiet(),
    }
}

/// The worst status among `checks`, ignoring passes and skips.
fn worst_problem(checks: &[&Check]) -> Option<Status> {
    let worst = checks.iter().map(|check| check.status).max_by_key(|status| status.severity());
    worst.filter(|status| status.severity() >= Status::Warn.severity())
}

/// The label of the worst status in `domain`. Each check is paired with whether it is waived.
fn domain_status(domain: &str, with_waivers: &[(&BenchCheck, bool)]) -> &'static str {
    let in_domain =
        with_waivers.iter().filter(|(it, _)| it.check.id.split('/').next() == Some(domain));
    let unwaived: Vec<&Check> =
        in_domain.clone().filter(|(_, is_waived)| !is_waived).map(|(it, _)| &it.check).collect();
    match worst_problem(&unwaived) {
        Some(status) => status.label(),
        None if unwaived.len() < in_domain.count() => "WAIVED",
        None if unwaived.iter().any(|check| check.status == Status::Pass) => Status::Pass.label(),
        None => "not judged",
    }
}

/// The check that says whether the run may support claims. A tolerated regression or a waived
/// performance gate does not prevent admission.
fn admission_check(
    campaign: &BenchCampaign,
    with_waivers: &[(&BenchCheck, bool)],
    wants_admission: bool,
) -> Check {
    let BenchCampaign { header, family, .. } = campaign;
    if !header.exploratory.is_empty() {
        let status = if wants_admission { Status::Warn } else { Status::Skipped };
        let reasons = header.exploratory.join("; ");
        let message = format!("not admitted, because the run is exploratory: {reasons}");
        return ValidDiagnostic.mark(Check::new(ADMISSION, status, message));
    }
    let mut obstacles = Vec::new();
    let mut waiver_note = "";
    for &(BenchCheck { check, class }, is_waived) in with_waivers {
        let is_accepted = *class == Some(Tolerated) || is_waived && *class == Some(ValidNoGo);
        if !is_accepted && !matches!(check.status, Status::Pass | Status::Skipped) {
            obstacles.push(check);
            if is_waived {
                waiver_note = "only a missed performance target can be waived";
            }
        }
    }
    if let Some(status) = worst_problem(&obstacles) {
        let ids: Vec<&str> = obstacles.iter().map(|check| check.id.as_str()).collect();
        let message = format!("not admitted, because of {}", ids.join(", "));
        return Check::new(ADMISSION, status, message).note("waivers", waiver_note);
    }
    let cases = pluralize(header.cases.len(), "case");
    let message = format!("admitted: the family is committed, and it ran in full ({cases})");
    Check::new(ADMISSION, Status::Pass, message)
        .note("family", format!("sha256 {}", header.family_sha256))
        .note("commit", header.contract_commit.as_deref().unwrap_or_default())
        .note("unverified", family.steps().unverified.as_ref().map_or("", |why| &why.0))
}
