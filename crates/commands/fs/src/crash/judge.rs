//! Whether a tree that a filesystem recovered is one that it may.

use std::ops::RangeInclusive;

use brownout_model::{Account, Durability, Model, Point, Tree};

use super::step::Step;
use super::transient::with_unique_transient_names;
use super::workload::{Ground, Script};

/// What is wrong with a state.
#[derive(Clone, Debug)]
pub(super) struct Flaw {
    /// For an id: `lost`, `garbled`, `model`, or the step that failed.
    pub(super) kind: &'static str,
    pub(super) said: String,
    /// How many steps had ended, if that matters.
    pub(super) after: Option<usize>,
}

impl Flaw {
    pub(super) fn headline(&self) -> String {
        match self.kind {
            "lost" => "what a sync promised is lost".to_owned(),
            "garbled" => "it holds what was never written, or an operation in part".to_owned(),
            "model" => "it keeps POSIX's promises, and breaks the description's model".to_owned(),
            "unreported" => "a sync hides them".to_owned(),
            "accepts-changes" => "the volume still accepts changes".to_owned(),
            "stays-writable" => "the volume does not become read-only".to_owned(),
            "keeps-writing" => "the volume still writes to the disk".to_owned(),
            step => format!("the {step} failed"),
        }
    }
}

pub(super) struct Judge<'a> {
    ground: &'a Ground,
    steps: &'a [Step],
    script: &'a Script,
    model: Model,
    durability: Durability<'a>,
}

pub(super) enum Ruling {
    Allowed,
    /// Too much was at risk to try every explanation.
    Undecided,
    Flawed(Flaw),
}

/// The best account of `tree` at any of `points`.
fn account(durability: &Durability<'_>, points: RangeInclusive<u32>, tree: &Tree) -> Account {
    let mut best = None;
    for point in points {
        match durability.account_for(Point(point), tree) {
            allowed @ Account::Allowed(_) => return allowed,
            Account::Undecided => best = Some(Account::Undecided),
            forbidden => best = best.filter(|best| *best == Account::Undecided).or(Some(forbidden)),
        }
    }
    best.unwrap_or(Account::Undecided)
}

impl<'a> Judge<'a> {
    pub(super) fn new(
        ground: &'a Ground,
        steps: &'a [Step],
        script: &'a Script,
        model: Model,
    ) -> Self {
        Self {
            ground,
            steps,
            script,
            model,
            durability: Durability::new(&script.timeline, model.into()),
        }
    }

    /// Judges `tree`, which a crash leaves once any number of steps in `ended` have ended.
    ///
    /// It must keep each promise that was made in that time. Only the first of those steps can have shaped it.
    pub(super) fn rule(&self, ended: RangeInclusive<usize>, tree: &Tree) -> Ruling {
        let (first, last) = ended.into_inner();
        let moments = (first + 1..last).filter(|&ended| self.script.syncs(ended - 1)).chain([last]);
        let mut ruling = Ruling::Allowed;
        for ended in moments {
            let points = self.script.after(ended).0
                ..=self.script.after(ended + usize::from(ended == first)).0;
            let strict = account(&self.durability, points.clone(), tree);
            match self.reconsider(strict, self.model, true, points.clone(), tree) {
                Account::Allowed(_) => {}
                Account::Undecided => ruling = Ruling::Undecided,
                Account::Forbidden(said) => {
                    return Ruling::Flawed(Flaw {
                        kind: self.kind(points, tree),
                        said,
                        after: Some(ended),
                    });
                }
            }
        }
        ruling
    }

    /// A better account of `tree` than `strict`, if it has one once transient names order nothing.
    /// Without `syncs`, the steps promise nothing.
    fn reconsider(
        &self,
        strict: Account,
        model: Model,
        syncs: bool,
        points: RangeInclusive<u32>,
        tree: &Tree,
    ) -> Account {
        if matches!(strict, Account::Allowed(_)) {
            return strict;
        }
        let steps = with_unique_transient_names(self.steps);
        let Some(script) = steps.and_then(|steps| self.ground.script(&steps, syncs)) else {
            return strict;
        };
        match account(&Durability::new(&script.timeline, model.into()), points, tree) {
            Account::Forbidden(_) => strict,
            better => better,
        }
    }

    fn kind(&self, points: RangeInclusive<u32>, tree: &Tree) -> &'static str {
        let under_posix = |script: &Script, syncs: bool| {
            let durability = Durability::new(&script.timeline, Model::Posix.into());
            let strict = account(&durability, points.clone(), tree);
            self.reconsider(strict, Model::Posix, syncs, points.clone(), tree)
        };
        if matches!(under_posix(self.script, true), Account::Allowed(_)) {
            return "model";
        }
        match self.ground.script(self.steps, false).map(|script| under_posix(&script, false)) {
            Some(Account::Forbidden(_)) => "garbled",
            _ => "lost",
        }
    }
}
