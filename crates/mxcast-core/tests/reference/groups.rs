//! Where the members of a ragged group go, and how much room they can need.

use mxcast_core::Format::{Mxfp8, Nvfp4};
use mxcast_core::groups::{Extent, GRANULE, Split};
use mxcast_core::request::Groups;
use mxcast_core::{Direction, Tensor};

use crate::{UNWRITTEN, cast, request};

/// Row `r` is all 2^r, whose MXFP8 elements are 256 under the scale 2^(r - 8).
#[test]
fn data_is_contiguous_and_each_member_pads_its_scales() {
    let x: Vec<_> = (0..5 * 32).map(|i| 2_f32.powi(i / 32)).collect();
    let mut groups = Groups::by_rows(Tensor::new(&[1, 0, 3], &[3]).unwrap());
    groups.align = 1;
    let mut request = request(&x, &[5, 32], Mxfp8);
    request.input.groups = Some(groups);
    let stored = cast(request);

    assert_eq!(stored.data, [[0x78; 4 * 32].as_slice(), &[UNWRITTEN; 32]].concat());
    // Two members have a tile each, and there is room for a third.
    let mut scales = [[0; 512], [0; 512], [UNWRITTEN; 512]];
    (scales[0][0], scales[1][0], scales[1][4], scales[1][8]) = (119, 120, 121, 122);
    assert_eq!((stored.scale_shape, &stored.scale[..]), ([384, 4], scales.as_flattened()));
    assert_eq!(stored.decoded[..4 * 32], x[..4 * 32]);
}

/// The most that `count` members within `rows` rows add up to, once each is padded.
fn most_padded_rows(count: usize, rows: usize, align: usize, padding: usize) -> usize {
    let mut most = vec![0; rows + 1];
    for _ in 0..count {
        let with_one_more = |room: usize| {
            let sizes = (0..=room).step_by(align);
            sizes.map(|size| size.next_multiple_of(padding) + most[room - size]).max().unwrap()
        };
        most = (0..=rows).map(with_one_more).collect();
    }
    most[rows]
}

#[test]
fn the_room_for_scales_suits_every_division() {
    let copies = [(Mxfp8, Direction::Rowwise, 128, 4), (Nvfp4, Direction::Columnwise, 64, 8)];
    for align in [1, 2, 3, 16, 48, 64, 128, 192] {
        for (count, rows) in [(1, 0), (1, 129), (2, 130), (3, 2), (3, 257), (4, 400)] {
            let split = Split { count, rows: Some(()), cols: None, align: [align, GRANULE] };
            let extent = Extent { rows, cols: 128, split: Some(split) };
            for (format, direction, padding, bytes_per_row) in copies {
                let needed = most_padded_rows(count, rows, align, padding) * bytes_per_row;
                let room = extent.scale_bytes(format, direction);
                let case = format!("{direction} {format} {extent:?}: {room} for {needed}");
                assert!(room >= needed, "{case}");
                assert!(align > 2 || room == needed, "{case}");
            }
        }
    }
}

#[test]
fn sizes_on_the_host_are_checked() {
    let complaint = |sizes: &[i64], align| {
        Groups::check_lists([Some(sizes), None], align, 40, 32).unwrap_err().to_string()
    };
    Groups::check_lists([Some(&[3, 0, 30, 7]), None], 1, 40, 32).unwrap();
    assert_eq!(
        complaint(&[41, -1], 1).split(':').next(),
        Some("member 0 of group_sizes is 41 x 32")
    );
    assert_eq!(complaint(&[-1, 41], 1), "group_sizes[0] is -1: a size cannot be negative");
    assert_eq!(complaint(&[6, 34], 3), "group_sizes[1] is 34: it must be a multiple of 3, or zero");
    assert_eq!(complaint(&[3, 30], 1), "group_sizes adds up to 33: the tensor has 40 rows");
}
