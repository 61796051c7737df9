//! Decides which harms of a check an entry's `observed` text describes.

use brownout_base::Check;

/// The harms of one check. Most checks have only one.
pub(super) struct Harms<'a> {
    check: &'a Check,
    /// What the failing step said in each harm. The harms that are not shown count as one, which
    /// said nothing.
    outputs: Vec<Vec<String>>,
}

impl<'a> Harms<'a> {
    pub(super) fn of(check: &'a Check) -> Self {
        let mut outputs = vec![Vec::new()];
        for (label, text) in &check.detail.notes {
            if label.starts_with(Check::HARM_LABEL_PREFIX) {
                outputs.push(outputs_in_harm_note(text));
            } else if label == Check::OMITTED_HARMS_LABEL {
                outputs.push(Vec::new());
            } else if Check::is_step_label(label) {
                outputs[0].push(text.clone());
            }
        }
        Self { check, outputs }
    }

    pub(super) fn count(&self) -> usize {
        self.outputs.len()
    }

    /// The indices of the harms that `observed` describes. brownout's own words count only if no
    /// step said that text. The message then stands for every harm, as it states their cause.
    pub(super) fn described_by(&self, observed: Option<&str>) -> Vec<usize> {
        let mut harms = Vec::from_iter(0..self.count());
        let Some(observed) = observed else { return harms };
        let said = |harm: &usize| self.outputs[*harm].iter().any(|text| text.contains(observed));
        if harms.iter().any(said) {
            harms.retain(said);
        } else if !self.check.message.contains(observed) {
            let is_in_own_note = self.check.detail.notes.iter().any(|(label, text)| {
                !label.starts_with(Check::HARM_LABEL_PREFIX) && text.contains(observed)
            });
            harms = if is_in_own_note { vec![0] } else { Vec::new() };
        }
        harms
    }
}

/// The texts in the note of another harm, without their labels and the line about its crash.
fn outputs_in_harm_note(note: &str) -> Vec<String> {
    let mut outputs: Vec<String> = Vec::new();
    for line in note.split('\n').skip(1) {
        match (line.strip_prefix("  "), outputs.last_mut()) {
            (Some(more), Some(output)) => output.extend(["\n", more]),
            _ => outputs.push(line.split_once(": ").map_or(line, |(_, text)| text).to_owned()),
        }
    }
    outputs
}
