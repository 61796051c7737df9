//! What an instrument has to show besides words. Figures are stored with the events, and the HTML page draws them.

use crate::Status;

/// One picture or table.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Figure {
    /// What it shows.
    pub title: String,
    /// How to read it, and what it leaves out.
    pub caption: String,
    /// Its data.
    pub drawing: Drawing,
}

/// The data of a figure.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Drawing {
    /// Its first row is the heading.
    Table(Vec<Vec<Cell>>),
    /// Some operations of a trace, in order.
    Timeline {
        /// The operations.
        steps: Vec<Step>,
        /// How many operations came before the power failed, if it did.
        crash: Option<u32>,
    },
    /// Numbers against numbers.
    Chart(Chart),
    /// A range of sectors, and the places in it where something was found.
    Map {
        /// The first sector, and the one after the last.
        range: [u64; 2],
        /// Each such pair, with the id of what was found there.
        marks: Vec<([u64; 2], String)>,
    },
}

/// One cell of a table.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Cell {
    /// What it says.
    pub text: String,
    /// The status whose colour it has.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub tone: Option<Status>,
}

/// One operation.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Step {
    /// Its place in the trace, from 1.
    pub number: u32,
    /// What sort it is.
    pub kind: StepKind,
    /// The path in whose lane it is drawn.
    pub lane: String,
    /// The system call.
    pub call: String,
    /// What that was done to.
    pub object: String,
    /// The process, and the place in it.
    pub who: String,
    /// What the crash did to it, if anything.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub fate: Option<String>,
}

/// The sorts of operation that are drawn differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum StepKind {
    /// It changes bytes, a size or attributes.
    Data,
    /// It changes a name.
    Name,
    /// It makes changes durable.
    Sync,
    /// It is printed.
    Acknowledgement,
    /// It is an injected fault.
    Fault,
}

/// Series of points.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Chart {
    /// Across, and then up.
    pub axes: [Axis; 2],
    /// Each with its name. No number is infinite.
    pub series: Vec<(String, Vec<[f64; 2]>)>,
    /// Whether lines join the points.
    pub is_joined: bool,
}

/// One axis of a chart.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Axis {
    /// What it measures.
    pub label: String,
    /// The unit of its numbers.
    pub unit: Unit,
    /// Whether equal steps are equal ratios.
    pub is_logarithmic: bool,
}

/// What a metric counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[allow(missing_docs, reason = "their names say it")]
pub enum Unit {
    Nanoseconds,
    Bytes,
    Count,
    BytesPerSecond,
    PerSecond,
}

impl Figure {
    /// One with no caption.
    pub fn new(title: impl Into<String>, drawing: Drawing) -> Self {
        Self { title: title.into(), caption: String::new(), drawing }
    }

    /// Gives it a `caption`.
    #[must_use]
    pub fn captioned(self, caption: impl Into<String>) -> Self {
        Self { caption: caption.into(), ..self }
    }
}

impl Cell {
    /// One in the colour of `status`.
    pub fn toned(text: impl Into<String>, status: Status) -> Self {
        Self { text: text.into(), tone: Some(status) }
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: text.into(), tone: None }
    }
}

impl Axis {
    /// One whose equal steps are equal differences.
    pub fn linear(label: impl Into<String>, unit: Unit) -> Self {
        Self { label: label.into(), unit, is_logarithmic: false }
    }

    /// One whose equal steps are equal ratios.
    pub fn logarithmic(label: impl Into<String>, unit: Unit) -> Self {
        Self { is_logarithmic: true, ..Self::linear(label, unit) }
    }
}
