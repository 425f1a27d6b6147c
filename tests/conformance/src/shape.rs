//! The shapes that a kernel meets, and their division into members.

use mxcast::DType;
use mxcast_core::groups::GRANULE;

/// The members of a group.
#[derive(Clone, Debug)]
pub struct Grouping {
    /// Their number.
    pub count: usize,
    /// The rows of each, if they vary.
    pub rows: Option<Vec<i64>>,
    /// The columns of each, if they vary.
    pub cols: Option<Vec<i64>>,
    /// The type of those sizes.
    pub dtype: DType,
}

impl Grouping {
    /// `count` members of one shape.
    pub fn uniform(count: usize) -> Self {
        Self { count, rows: None, cols: None, dtype: DType::I64 }
    }

    /// Members with these sizes. A side with none does not vary.
    pub fn sized(rows: &[i64], cols: &[i64]) -> Self {
        let given = |sizes: &[i64]| (!sizes.is_empty()).then(|| sizes.to_vec());
        Self { rows: given(rows), cols: given(cols), ..Self::uniform(rows.len().max(cols.len())) }
    }
}

/// The rows and columns of some values, and their members.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub rows: usize,
    pub cols: usize,
    pub groups: Option<Grouping>,
    /// What the members' rows are multiples of, if they vary.
    pub align: usize,
}

impl From<(usize, usize)> for Shape {
    fn from((rows, cols): (usize, usize)) -> Self {
        Self { rows, cols, groups: None, align: GRANULE }
    }
}

impl Shape {
    /// Lone matrices.
    pub fn matrices(shapes: &[(usize, usize)]) -> Vec<Self> {
        shapes.iter().map(|&shape| shape.into()).collect()
    }

    /// `count` members of `rows` x `cols`.
    pub fn uniform(count: usize, (rows, cols): (usize, usize)) -> Self {
        Self { groups: Some(Grouping::uniform(count)), ..(count * rows, cols).into() }
    }

    /// Members with these sizes, in a tensor of this `capacity`.
    pub fn sized(capacity: (usize, usize), rows: &[i64], cols: &[i64]) -> Self {
        Self { groups: Some(Grouping::sized(rows, cols)), ..capacity.into() }
    }

    /// Members with these `sizes`, each rounded up to a multiple of `align`, and then `spare` rows.
    pub fn ragged(align: usize, sizes: &[i64], spare: usize, cols: usize) -> Self {
        let round = |&size: &i64| (size as usize).next_multiple_of(align) as i64;
        let sizes: Vec<_> = sizes.iter().map(round).collect();
        let rows = sizes.iter().sum::<i64>() as usize + spare;
        Self { align, ..Self::sized((rows, cols), &sizes, &[]) }
    }

    /// One block, less than one, ragged, one tile, and several tiles each way with and without edges.
    pub fn usual_matrices() -> Vec<Self> {
        Self::matrices(&[
            (1, 32),
            (5, 7),
            (33, 40),
            (128, 128),
            (129, 272),
            (256, 256),
            (48, 1168),
            (300, 98),
        ])
    }

    /// Groups of each kind whose sizes are whole tiles. `one_width` rules out varying columns.
    pub fn usual_groups(one_width: bool) -> Vec<Self> {
        let mut shapes = vec![
            Self::uniform(3, (33, 40)),
            Self::uniform(2, (160, 128)),
            Self::sized((384, 160), &[128, 0, 0, 256], &[]),
            Self::sized((421, 38), &[0, 256, 128, 0], &[]),
        ];
        if !one_width {
            shapes.push(Self::sized((128, 512), &[], &[128, 0, 256]));
            shapes.push(Self::sized((1, 66_000), &[128, 0, 256, 128], &[256, 128, 128, 0]));
        }
        shapes
    }

    /// Groups whose members end before, at and after the edges of blocks and tiles.
    pub fn usual_ragged_groups() -> Vec<Self> {
        let experts: Vec<_> = (0..260).map(|i| [0, 1, 0, 3, 0, 0, 2][i % 7]).collect();
        let lone: Vec<_> = (0..1100).map(|i| if i % 367 == 365 { 37 } else { 0 }).collect();
        vec![
            Self::ragged(1, &[3, 0, 30, 7], 0, 64),
            Self::ragged(1, &[1], 0, 32),
            Self::ragged(1, &[127, 1, 128, 129, 0], 0, 128),
            Self::ragged(1, &[0, 0, 31, 33, 15, 17, 65, 63], 5, 40),
            Self::ragged(1, &[5, 2, 9], 1, 1168),
            Self::ragged(1, &[0, 0, 0], 70, 32),
            Self::ragged(1, &experts, 3, 32),
            Self::ragged(1, &lone, 0, 96),
            Self::ragged(2, &[2, 258, 0, 34], 131, 7),
            Self::ragged(3, &[3, 129, 0, 6], 2, 272),
            Self::ragged(16, &[16, 144, 0, 48], 9, 98),
            Self::ragged(64, &[64, 0, 192, 64], 0, 128),
        ]
    }

    /// The smallest shape from this one on whose members' rows and columns are these multiples.
    pub(crate) fn fitted(self, (of_rows, of_cols): (usize, usize)) -> Self {
        let cols = self.cols.next_multiple_of(of_cols);
        let count = match &self.groups {
            Some(Grouping { cols: Some(_), .. }) => return self,
            Some(Grouping { rows: Some(sizes), .. }) if self.align != GRANULE => {
                let spare = self.rows - sizes.iter().sum::<i64>() as usize;
                let align = (1..).map(|n| n * self.align).find(|align| align % of_rows == 0);
                return Self::ragged(align.expect("their product is one"), sizes, spare, cols);
            }
            Some(Grouping { rows: None, count, .. }) => *count,
            _ => 1,
        };
        Self { rows: self.rows.next_multiple_of(count * of_rows), cols, ..self }
    }
}
